"""NVIDIA's libraries. The wheel brings its own, so a system copy matters only if it is loaded in their place."""

import posixpath
import re
import shlex

from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import series
from windtunnel.diagnose.doctor.wheels import nearest_wheel, own_wheel, pip, reinstall_advice


def _shadowed(stack: Stack) -> Findings:
    if clash := stack.seen("library_clash"):
        rivals = stack.loaded_rivals or stack.rival_libraries
        where = f" Found outside the wheels: {', '.join(rivals[:3])}." if rivals else ""
        message = f"The log says {clash}: another version of an NVIDIA library is loaded than the one expected.{where}"
        yield finding("error", "library-shadowed", message, _unshadow(stack, rivals))
    elif stack.loaded_rivals:
        message = f"torch loaded {', '.join(stack.loaded_rivals[:3])} in place of the copy in its wheels."
        yield finding("warning", "library-shadowed", message, _unshadow(stack, stack.loaded_rivals))


def _unshadow(stack: Stack, rivals: list[str]) -> str:
    if any(rival in stack.variables.get("LD_PRELOAD", "") for rival in rivals):
        return "Stop preloading it:\nunset LD_PRELOAD"
    folders = [folder for folder in stack.variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    guilty = {posixpath.dirname(rival) for rival in rivals}
    suspects = [f for f in folders if posixpath.normpath(f) in guilty] or [
        f for f in folders if re.search("cuda|cudnn|nccl", f)
    ]
    if not suspects and (twins := _twins(stack)):
        return _remove_twins(stack, twins[0])
    kept = ":".join(folder for folder in folders if folder not in suspects)
    command = f"export LD_LIBRARY_PATH={shlex.quote(kept)}" if suspects and kept else "unset LD_LIBRARY_PATH"
    return f"Take the system's CUDA folders off the search path. If that does not help, reinstall torch.\n{command}"


def _twins(stack: Stack) -> list[list[str]]:
    """Wheels of one library for two CUDA versions. They unpack to the same files, so the later one wins."""
    groups = [
        sorted(name for name in stack.packages if name.startswith(f"nvidia-{library}-cu"))
        for library in ("cudnn", "nccl")
    ]
    return [group for group in groups if len(group) > 1]


def _remove_twins(stack: Stack, names: list[str]) -> str:
    ours = f"-cu{stack.torch_cuda[0]}" if stack.torch_cuda else names[-1][-5:]
    keep = next((name for name in names if name.endswith(ours)), names[-1])
    return (
        f"Keep only torch's:\n{pip(stack)} uninstall -y {' '.join(names)}\n"
        f"{pip(stack)} install {keep}=={stack.packages[keep]}"
    )


def _installed_twice(stack: Stack) -> Findings:
    for names in _twins(stack):
        message = f"{' and '.join(names)} are both installed, and overwrite each other's files."
        yield finding("warning", "library-shadowed", message, _remove_twins(stack, names))


def _as_pinned(stack: Stack) -> Findings:
    wheel = own_wheel(stack)
    if wheel is None:
        return
    for library, pinned in (("cudnn", wheel.build.cudnn), ("nccl", wheel.build.nccl)):
        name = f"nvidia-{library}-cu{wheel.build.cuda[0]}"
        installed = stack.packages.get(name)
        # A newer minor version is compatible, and people install one on purpose.
        if installed and pinned and (installed.major != pinned.major or series(installed) < series(pinned)):
            message = f"{name} is {installed}, and {wheel} was built with {pinned}."
            yield finding(
                "warning", f"{library}-mismatch", message, f"Restore it:\n{pip(stack)} install {name}=={pinned}"
            )


def _missing(stack: Stack) -> Findings:
    if seen := stack.seen("library_missing"):
        message = (
            f"{seen.values['file']} cannot be loaded. Either torch's NVIDIA wheels were removed, "
            "or the package that asks for it was built for another CUDA or cuDNN than torch's."
        )
        fix = (
            "Take a build of that package for torch's CUDA. If torch itself asks: "
            f"{reinstall_advice(stack, nearest_wheel(stack))}"
        )
        yield finding("error", "library-missing", message, fix)


RULES: tuple[Rule, ...] = (_shadowed, _installed_twice, _as_pinned, _missing)
