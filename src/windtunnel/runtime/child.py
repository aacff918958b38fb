"""One guarded run of the script, from start to clean-up."""

import compileall
import contextlib
import functools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from windtunnel.core.errors import InputError
from windtunnel.core.results.guard import GuardReport
from windtunnel.runtime.aftermath import settle
from windtunnel.runtime.host_memory import MemoryMeter, default_limit_bytes
from windtunnel.runtime.interpreter import Interpreter, check_system
from windtunnel.runtime.job import Job
from windtunnel.runtime.scratch import check_room, delete_folder, find_anchors, resolve_allowed, scratch_folder
from windtunnel.runtime.signals import interruptible, uninterrupted
from windtunnel.runtime.stack import Stack, read_stack
from windtunnel.runtime.streams import Output, lent_streams
from windtunnel.runtime.supervise import Limits, Supervisor

_GUARD_PARTS = ("overlay", "landlock")


@dataclass(frozen=True)
class ChildRun:
    ending: Literal["exited", "crashed", "time-limit", "memory-limit"]
    returncode: int
    signal_name: str | None
    """The signal that the child crashed with."""
    folder: Path
    """What the task wrote. It is deleted when the context ends."""
    seconds: float
    peak_host_bytes: int
    host_memory_limit_bytes: int
    stack: Stack
    """At a crash or a limit. Empty if unknown."""
    guard: GuardReport
    left_processes: bool = False
    """Whether others of its processes still ran when the first ended. Known on Linux only."""


@contextlib.contextmanager
def run_child(
    job: Job,
    interpreter: Interpreter,
    task: str | None,
    settings: dict[str, Any],
    *,
    limits: Limits,
    allow_write: Sequence[Path] = (),
    output: Output,
    environment: Mapping[str, str] = {},
    layer: Path | None = None,
) -> Iterator[ChildRun]:
    """Run the job under `task`, a module of `child`, and yield once no process of it is left.

    Diverted writes go to `layer` where one is given, so that a later run on the same layer finds them.
    """
    check_system()
    allowed = resolve_allowed(allow_write)
    _compile_child()
    limit_bytes = limits.host_memory_bytes or default_limit_bytes()
    meter = MemoryMeter(limit_bytes)
    with interruptible(), lent_streams(output), scratch_folder() as scratch, contextlib.ExitStack() as clean_up:
        layer = layer or scratch
        order_file = _write_order(scratch, layer, job, allowed, python=interpreter.path, task=task, settings=settings)
        started = time.monotonic()
        with uninterrupted():
            supervisor = Supervisor(order_file, {**os.environ, **environment, "TMPDIR": str(layer / "tmp")}, output)
            clean_up.callback(_clear_away, supervisor, scratch)
        try:
            limit = supervisor.watch(limits.seconds, meter, scratch / "stack")
        finally:  # Complete downloads are kept after Ctrl-C too.
            returncode = supervisor.stop()
            seconds = time.monotonic() - started
            guard = settle(scratch, layer, allowed)
        check_room(scratch)
        crashed = limit is None and returncode < 0
        yield ChildRun(
            ending=limit or ("crashed" if crashed else "exited"),
            returncode=returncode,
            signal_name=_name_signal(-returncode) if crashed else None,
            folder=scratch / "task",
            seconds=seconds,
            peak_host_bytes=meter.peak_bytes,
            host_memory_limit_bytes=limit_bytes,
            stack=read_stack(scratch / "stack") if limit or crashed else [],
            guard=guard,
            left_processes=(scratch / "left-processes").exists(),
        )


def _clear_away(supervisor: Supervisor, scratch: Path) -> None:
    with uninterrupted():
        supervisor.stop()
        delete_folder(scratch)  # While the keeper lives, to finish it should we be killed.
        supervisor.dismiss_keeper()


@functools.cache
def _compile_child() -> None:
    """The guard keeps the child from storing our bytecode, and not every installer has."""
    for package in () if sys.dont_write_bytecode else ("child", "core/trace", "core/allocator"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)


def _write_order(scratch: Path, layer: Path, job: Job, allowed: list[str], *, python: Path, **task: object) -> Path:
    """The fields are explained in `child/boot/order.py`."""
    if os.pathsep in __file__ and os.pathsep in str(scratch):  # PYTHONPATH must name one of the two to the workers.
        raise InputError(
            f"Both Windtunnel's folder and {scratch.parent} have a colon in their path. Set TMPDIR to one without."
        )
    for folder in (scratch / "task", layer / "tmp", layer / "files", layer / "deleted"):
        folder.mkdir(parents=True, exist_ok=True)
    order = {
        "python": str(python),
        "script": job.script and str(job.script),
        "module": job.module,
        "arguments": job.arguments,
        "scratch": str(scratch),
        "layer": str(layer),
        "writable": [str(scratch), str(layer), *allowed],
        "anchors": find_anchors(job),
        "skip": _skipped_guard_parts(),
        **task,
    }
    file = scratch / "order.json"
    file.write_text(json.dumps(order))
    return file


def _skipped_guard_parts() -> list[str]:
    parts = os.environ.get("WINDTUNNEL_GUARD_SKIP", "").lower().replace(",", " ").split()
    if unknown := [part for part in parts if part not in _GUARD_PARTS]:
        raise InputError(f"WINDTUNNEL_GUARD_SKIP names {unknown[0]!r}. It takes {' and '.join(_GUARD_PARTS)}.")
    return parts


def _name_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
