"""Gives each of the script's processes a name that is the same in every run, and its log an end."""

import atexit
import itertools
import os
import sys
from types import ModuleType
from typing import Any

from ...ending import is_outermost_python
from ...imports import when_imported
from ...patches import Function, wrap
from .callers import direct_place
from .probe import Probe


def name_this_process() -> str | None:
    """None for one that multiprocessing started, which learns its name from its parent."""
    if any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        return None
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    if is_outermost_python():
        return "main"
    return f"rank{rank}" if rank.isdigit() else "python"


def follow_processes(probe: Probe) -> None:
    started = itertools.count(1)

    def start(original: Function, process: Any) -> None:
        # The object reaches the child however that is started: forked, spawned or through a fork server.
        process._windtunnel = (f"{probe.name}.{next(started)}", probe.has_unordered_loader)
        original(process)

    def bootstrap(original: Function, process: Any, *args: Any, **options: Any) -> Any:
        name, probe.has_unordered_loader = getattr(process, "_windtunnel", ("python", False))
        probe.begin(name)
        return original(process, *args, **options)

    def fork(original: Function) -> Any:
        name = direct_place() and f"{probe.name}.{next(started)}"
        if (pid := original()) == 0 and name:
            probe.begin(name)
        return pid

    def exit_at_once(original: Function, status: int) -> None:
        probe.flush()  # No exit handler will run. This is also how multiprocessing ends what it has forked.
        original(status)

    def patch(module: ModuleType) -> None:
        wrap(module, "BaseProcess.start", start)
        wrap(module, "BaseProcess._bootstrap", bootstrap)

    atexit.register(probe.flush)
    wrap(os, "fork", fork)
    wrap(os, "_exit", exit_at_once)
    when_imported("multiprocessing.process", patch)
