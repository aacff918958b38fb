"""Starts the user's script in a guarded child, supervises it, and leaves nothing behind."""

from windtunnel.runtime.child import ChildRun, run_child
from windtunnel.runtime.endings import explain_cut
from windtunnel.runtime.interpreter import Interpreter, choose_interpreter, find_interpreter
from windtunnel.runtime.job import Job, make_job
from windtunnel.runtime.streams import Output
from windtunnel.runtime.supervise import Limits

__all__ = [
    "ChildRun",
    "Interpreter",
    "Job",
    "Limits",
    "Output",
    "choose_interpreter",
    "explain_cut",
    "find_interpreter",
    "make_job",
    "run_child",
]
