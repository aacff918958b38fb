"""Gathers the clues in a log into failures."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import isclose, prod
from typing import Any

from windtunnel.core.results.oom import Framework, Stage
from windtunnel.diagnose.oom.clues import Clue, Frame, find_clues
from windtunnel.diagnose.oom.failure import Failure
from windtunnel.diagnose.oom.sites import is_library, stage_of
from windtunnel.diagnose.oom.wordings import DTYPE_BYTES

# In characters. A pool's report has no such bound: a dump of any length lies between its parts.
_MESSAGE_GAP = 600
_FRAME_GAP = 500
_MAX_DEVICES = _MAX_PROCESSES = 256
_MAX_TENSOR_BYTES = 1 << 80
_ABSURD_BYTES = 1 << 50

Devices = dict[int, dict[str, Any]]


@dataclass
class _Draft:
    failure: Failure
    devices: Devices
    """What the log had said of each card by then."""
    last_position: int
    named: bool = False
    """Whether a phrase said outright that memory ran out."""


def find_failures(lines: Iterable[str]) -> Iterator[Failure]:
    reader = _Reader()
    for clue in find_clues(lines):
        if isinstance(clue, Frame):
            reader.note_frame(clue)
        elif clue.wording.family in ("device", "log"):
            reader.note_context(clue)
        else:
            yield from reader.add(clue)
    for family in list(reader.drafts):
        yield from reader.close(family)


@dataclass
class _Traceback:
    position: int = 0
    script: str | None = None
    own: Frame | None = None
    """The innermost frame of the user's own code."""
    stage: Stage | None = None


class _Reader:
    def __init__(self) -> None:
        self.drafts: dict[str, _Draft] = {}
        self._tags: set[str] = set()
        self._devices: Devices = {}
        self._device = 0
        self._program: int | None = None
        self._traceback = _Traceback()

    def note_frame(self, frame: Frame) -> None:
        if frame.file is None or frame.position - self._traceback.position > _FRAME_GAP:
            self._traceback = _Traceback()
        traceback = self._traceback
        traceback.position = frame.position
        if frame.file is None:
            return
        traceback.stage = stage_of(frame.file, frame.function)
        if not is_library(frame.file):
            if traceback.own is None and frame.function == "<module>" and frame.file.endswith(".py"):
                traceback.script = frame.file
            traceback.own = frame
        if re.match(r"[A-Za-z]:\\", frame.file):
            self._tags.add("windows")

    def note_context(self, clue: Clue) -> None:
        self._tags |= clue.wording.tags
        if clue.wording.family == "log":
            self._program = clue.values.get("program", self._program)
            return
        self._device = clue.values.get("device", self._device)
        if self._device < _MAX_DEVICES:
            self._devices = self._devices | {self._device: self._devices.get(self._device, {}) | clue.values}

    def add(self, clue: Clue) -> Iterator[Failure]:
        family, values = clue.wording.family, _with_tensor_size(clue.values)
        if family in self.drafts and not _continues(self.drafts[family], clue, values):
            yield from self.close(family)
        if family not in self.drafts:
            self.drafts[family] = _Draft(Failure(), self._devices, clue.position)
        draft = self.drafts[family]
        failure = draft.failure
        draft.last_position = clue.position
        if clue.wording.role != "adds":
            draft.named = True
            self._locate(failure, clue.position)
            if family == "pool":
                # A failure can follow a warning about a request of the same size.
                failure.tags.discard("recovered")
                self._take_program(failure)
        failure.tags |= clue.wording.tags
        self._tags |= clue.wording.tags & {"expandable"}
        for name, value in values.items():
            if name != "process":
                setattr(failure, name, value)
            elif len(failure.processes) < _MAX_PROCESSES:
                failure.processes.append(value)

    def close(self, family: str) -> Iterator[Failure]:
        draft = self.drafts.pop(family)
        failure = draft.failure
        _derive(failure)
        if not draft.named and failure.detail < 2:
            return
        failure.tags.add(family)
        failure.framework = _framework(failure.tags, failure.tags | self._tags)
        failure.tags |= self._tags
        if failure.framework != "pytorch" and "host" not in failure.tags:
            _describe_card(failure, draft.devices)
        yield failure

    def _locate(self, failure: Failure, position: int) -> None:
        traceback = self._traceback
        if position - traceback.position <= _FRAME_GAP:
            failure.stage = traceback.stage
            if traceback.own:
                failure.file, failure.line, failure.script = traceback.own.file, traceback.own.line, traceback.script

    def _take_program(self, failure: Failure) -> None:
        """XLA's warning that a program is over its budget comes before the failure that it foretells."""
        if self._program is not None:
            failure.program, self._program = self._program, None
            failure.tags.add("over-budget")


def _continues(draft: _Draft, clue: Clue, values: dict[str, Any]) -> bool:
    if clue.wording.role == "opens":
        return False
    known = [(getattr(draft.failure, name, None), value) for name, value in values.items()]
    repeated = [(old, new) for old, new in known if old is not None]
    if clue.wording.family != "pool":
        return not repeated and clue.position - draft.last_position <= _MESSAGE_GAP
    # A pool's report gives a figure several times, rounded in different ways.
    return "program" in values or all(_same(old, new) for old, new in repeated)


def _same(old: object, new: object) -> bool:
    if isinstance(old, int) and isinstance(new, int) and min(old, new) > _MAX_DEVICES:
        return isclose(old, new, rel_tol=0.01, abs_tol=256)
    return old == new


def _with_tensor_size(values: dict[str, Any]) -> dict[str, Any]:
    if "shape" not in values:
        return values
    return values | {"request": min(prod(values["shape"]) * DTYPE_BYTES[values["dtype"]], _MAX_TENSOR_BYTES)}


def _derive(failure: Failure) -> None:
    if failure.allocated is not None and failure.reserved is not None:
        failure.idle = max(failure.reserved - failure.allocated, 0)
    elif failure.allocated is not None and failure.idle is not None:
        failure.reserved = failure.allocated + failure.idle
    # With no fraction set, the cudaMallocAsync backend prints a limit of 16 EiB.
    if failure.limit is not None and not 0 < failure.limit < (failure.capacity or _ABSURD_BYTES):
        failure.limit = None
    failure.capacity = failure.capacity or None
    # Under WSL the driver cannot say what a process holds, and that is printed as 16 EiB too.
    failure.processes = [size for size in failure.processes if size <= _ABSURD_BYTES]
    failure.own = failure.own if (failure.own or 0) <= _ABSURD_BYTES else None
    if failure.allocator and re.search("cpu|host", failure.allocator):
        failure.tags.add("host")
    elif failure.allocator and (number := re.match(r"gpu_([0-9]+)_", failure.allocator)):
        failure.device = int(number[1])


def _framework(own_tags: set[str], tags: set[str]) -> Framework | None:
    """The failure's own wording counts first, since a log may name every framework that is installed."""
    if "other" in own_tags:
        return None
    if "pool" not in own_tags and "pytorch" in tags:
        return "pytorch"
    if "tensorflow" in own_tags:
        return "tensorflow"
    if "jax" in tags or ("xla" in tags and "tensorflow" not in tags):
        return "jax"
    return "tensorflow" if tags & {"pool", "tensorflow"} else None


def _describe_card(failure: Failure, devices: Devices) -> None:
    only = next(iter(devices)) if len(devices) == 1 else -1
    for name, value in devices.get(only if failure.device is None else failure.device, {}).items():
        if getattr(failure, name) is None and (value or name in ("device", "free_at_start")):
            setattr(failure, name, value)
