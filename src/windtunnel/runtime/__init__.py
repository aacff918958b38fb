"""Starts any command in a sandbox, supervises it, and leaves nothing behind."""

from windtunnel.runtime.interpreter import Interpreter, choose_interpreter, find_interpreter
from windtunnel.runtime.job import Job, make_job
from windtunnel.runtime.sandbox import SandboxPolicy, explain_held_back
from windtunnel.runtime.session import ChildRun, explain_cut, run_child
from windtunnel.runtime.streams import Output
from windtunnel.runtime.watch import Limits

__all__ = [
    "ChildRun",
    "Interpreter",
    "Job",
    "Limits",
    "Output",
    "SandboxPolicy",
    "choose_interpreter",
    "explain_cut",
    "explain_held_back",
    "find_interpreter",
    "make_job",
    "run_child",
]
