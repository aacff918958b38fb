"""The Python processes of a command that left a trace, and which of them a report is about."""

import json
import os
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from windtunnel.core.trace.entries import Alloc, End, Entry, Fact, Process
from windtunnel.core.trace.file import read_trace
from windtunnel.core.trace.notes import SkippingAhead
from windtunnel.core.trace.shared import Frame
from windtunnel.core.trace.steps import Steps, find_steps

_ENDS_EVERYTHING = ("bad-input", "unsupported-torch", "our-fault")
_STOPPED_BY_US = ("steady", "steps", "growth", "budget")
_FAILURES = ("failed", "unrehearsable", "out-of-memory")


@dataclass(frozen=True)
class OtherProcess:
    """One that the report's figures leave out."""

    name: str
    peak_reserved_bytes: int
    """0 where it never used the GPU."""
    failure: str | None
    """What it failed with, after training had been cut short."""
    is_beside: bool
    """Whether it held memory on the same GPU at the same time."""
    stack: Frame | None
    """Of its first allocation, or else of its failure."""


@dataclass(frozen=True)
class _Recorded:
    process: Process
    entries: list[Entry]
    closed: float
    """When it was last written to. Infinite where the process was still running as the command was ended."""

    @cached_property
    def first_alloc(self) -> Alloc | None:
        return next((entry for entry in self.entries if type(entry) is Alloc), None)

    @cached_property
    def end(self) -> End:
        return next((entry for entry in reversed(self.entries) if type(entry) is End), End("failed"))

    @cached_property
    def steps(self) -> Steps:
        return find_steps(self.entries)

    @cached_property
    def was_cut(self) -> bool:
        """Whether we kept it from its true end, so that what it would have left behind may be missing."""
        return self.end.reason in _STOPPED_BY_US or any(type(entry) is SkippingAhead for entry in self.entries)

    @cached_property
    def filled_the_card(self) -> bool:
        is_overflow = (type(entry) is Alloc and entry.outcome == "overflowed" for entry in self.entries)
        return self.end.reason == "out-of-memory" or any(is_overflow)

    @property
    def has_failed(self) -> bool:
        return self.end.reason in _FAILURES and not self.was_cut


def read_processes(folder: Path) -> tuple[list[Entry], tuple[OtherProcess, ...]]:
    """The trace that decides the verdict, and what else was seen. It is empty where no process left one."""
    recorded = list(filter(None, map(_read, sorted(folder.glob("*.trace")))))
    if not recorded:
        return [], ()
    chosen = _choose(recorded)
    others = [_describe(each, chosen) for each in recorded if each is not chosen and _matters(each, chosen)]
    return [chosen.entries[0], *_read_facts(folder / "facts"), *chosen.entries[1:]], tuple(others)


def _read(file: Path) -> _Recorded | None:
    entries = read_trace(file)
    if not entries or not isinstance(entries[0], Process):  # It was killed as it began.
        return None
    has_end = any(type(entry) is End for entry in reversed(entries))
    return _Recorded(entries[0], entries, file.stat().st_mtime if has_end else float("inf"))


def _choose(recorded: list[_Recorded]) -> _Recorded:
    if fatal := next((each for each in recorded if each.end.reason in _ENDS_EVERYTHING), None):
        return fatal
    on_gpu = [each for each in recorded if each.first_alloc]
    if not on_gpu:  # A launcher fails because its rank did, and that was started later.
        return max(recorded, key=lambda each: each.process.started)
    if full := next((each for each in on_gpu if each.filled_the_card), None):
        return full
    first_cut = min((each.closed for each in on_gpu if each.was_cut), default=float("inf"))
    trainers = [each for each in on_gpu if len(on_gpu) == 1 or each.steps.kind == "optimizer"]
    best = max(trainers or on_gpu, key=lambda each: each.end.peak_reserved_bytes)
    # A check of the GPU may come first, and the training then fail before it has allocated anything.
    candidates = on_gpu if trainers and best.steps.ends else recorded
    failed = [each for each in candidates if each.has_failed and each.process.started < first_cut]
    return max(failed, key=lambda each: each.process.started) if failed else best


def _matters(other: _Recorded, chosen: _Recorded) -> bool:
    """A mere check that there is a GPU does not."""
    if other.has_failed and other.process.started > chosen.closed:
        return True
    needs_more = other.end.peak_reserved_bytes > chosen.end.peak_reserved_bytes
    return bool(other.first_alloc) and (needs_more or bool(other.steps.ends) or _is_beside(other, chosen))


def _is_beside(one: _Recorded, other: _Recorded) -> bool:
    overlaps = one.process.opened < other.closed and other.process.opened < one.closed
    return bool(one.first_alloc and other.first_alloc) and overlaps and one.process.device == other.process.device


def _describe(other: _Recorded, chosen: _Recorded) -> OtherProcess:
    first, (program, *arguments) = other.first_alloc, other.process.command
    return OtherProcess(
        name=shlex.join([os.path.basename(program), *arguments[:1]]),
        peak_reserved_bytes=other.end.peak_reserved_bytes,
        failure=other.end.message.partition("\n")[0] if other.has_failed else None,
        is_beside=_is_beside(other, chosen),
        stack=first.context.stack if first else other.end.stack,
    )


def _read_facts(file: Path) -> list[Fact]:
    """What `nvidia-smi` was asked about the card."""
    lines = dict.fromkeys(file.read_text().split("\n")[:-1]) if file.exists() else {}
    return [Fact(*json.loads(line)) for line in lines]
