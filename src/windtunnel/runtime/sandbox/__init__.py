"""The parent's side of the sandbox. `child.sandbox` is the side that runs in the job."""

from windtunnel.runtime.sandbox.session import SandboxPolicy, explain_held_back, open_sandbox, written_paths

__all__ = ["SandboxPolicy", "explain_held_back", "open_sandbox", "written_paths"]
