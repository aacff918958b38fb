"""The rehearsals of one comparison, each used for as many cards as it holds for."""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.run import Candidate, RunReport
from windtunnel.core.trace.entries import Fact
from windtunnel.rehearsal.attempt import Setup
from windtunnel.rehearsal.compare.carry import carry
from windtunnel.rehearsal.progress import Progress
from windtunnel.rehearsal.rehearse import Rehearsed, observe, report_on

# Traces are large, and cards come in an order in which those that could share one are neighbours.
_MAX_KEPT = 6
_OWN_FACTS = {"name": "name", "capacity_bytes": "memory"}
"""Few cards share these, so a script that reads one is rehearsed on nearly all."""


class Played(NamedTuple):
    rehearsed: Rehearsed
    report: RunReport


class Stage:
    def __init__(self, first: Rehearsed, progress: Progress) -> None:
        self._first = first
        self._recent: list[Rehearsed] = []
        self._progress = progress
        self.position = ""
        """How far the comparison is, such as "card 3 of 28"."""

    def play(self, setup: Setup, note: str = "") -> tuple[Candidate, Played | None]:
        """The second is None where the script failed."""
        gpu = setup.gpu
        candidate = Candidate(gpu=gpu.id, gpu_count=setup.world.gpus, capacity_bytes=gpu.capacity_bytes)
        try:
            rehearsed, is_new = self._find(setup, note)
        except NoVerdictError as error:
            return msgspec.structs.replace(candidate, error=str(error)), None
        report = report_on(rehearsed)
        return _describe(candidate, report, was_rehearsed=is_new), Played(rehearsed, report)

    def _find(self, setup: Setup, note: str) -> tuple[Rehearsed, bool]:
        for donor in (self._first, *self._recent):
            if (donor.setup.job, donor.setup.world) != (setup.job, setup.world):
                continue
            if donor.setup.gpu == setup.gpu:
                return replace(donor, setup=setup), True
            if carried := carry(donor, setup.gpu):
                return replace(carried, setup=setup), False
        reads = [_OWN_FACTS[fact.name] for fact in self._first.seen.all(Fact) if fact.name in _OWN_FACTS]
        why = f", since the script reads the card's {reads[0]}" if reads else ""
        self._progress.begin(f"on {setup.gpu.id}{note} ({self.position}){why}")
        self._recent = [observe(setup), *self._recent[: _MAX_KEPT - 1]]
        return self._recent[0], True


def _describe(candidate: Candidate, report: RunReport, *, was_rehearsed: bool) -> Candidate:
    memory, time = report.memory, report.time
    may_fit = memory.fits is not False
    return msgspec.structs.replace(
        candidate,
        fits=memory.fits,
        is_narrow=memory.is_narrow,
        needed_bytes=memory.needed_bytes,
        step_seconds=time.step_seconds if may_fit else None,
        step_seconds_range=time.step_seconds_range if may_fit else None,
        total_seconds=time.total_seconds,
        cost=report.cost,
        was_rehearsed=was_rehearsed,
        findings=[each for each in report.findings if each.severity != "info"],
    )
