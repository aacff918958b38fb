"""Finding the causes by experiment: pin a source, run again, and see whether the difference goes."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from windtunnel.core.errors import NoVerdictError
from windtunnel.diagnose.repro.catalog import SOURCES
from windtunnel.diagnose.repro.parting import Parting, find_parting, summarise
from windtunnel.diagnose.repro.records import Run, Sighting
from windtunnel.diagnose.repro.runner import Conditions, Pin, Runner
from windtunnel.diagnose.repro.suspects import rank_suspects

_MOST_CAUSES = 8
_TRIED_ALONE = 2


@dataclass(frozen=True)
class Trial:
    """Two runs under the same pins."""

    pins: frozenset[Pin]
    first: Run
    second: Run
    parting: Parting | None


@dataclass(frozen=True)
class Culprit:
    pin: Pin
    before: Trial
    """The runs whose difference went when it was pinned."""


@dataclass(frozen=True)
class Outcome:
    culprits: list[Culprit]
    last: Trial
    """With every culprit pinned. If these still part, the rest could not be pinned."""
    ruled_out: list[Pin]


class Experiments:
    def __init__(self, runner: Runner, base: Conditions, parted: Trial, variant: int) -> None:
        """Each repeats the two runs that parted, with the entropy that they had. `variant` is that of the second."""
        self._runner = runner
        self._parted = parted
        self._base = replace(base, is_experiment=True, state=False, entropy_seed=parted.first.entropy_seed)
        self._other = replace(self._base, variant=variant, entropy_seed=parted.second.entropy_seed)
        self._firsts = {parted.pins: parted.first}
        self._trials: dict[frozenset[Pin], Trial | None] = {}

    def search(self) -> Outcome:
        trial = self._parted
        culprits: list[Culprit] = []
        while trial.parting and len(culprits) < _MOST_CAUSES:
            suspects = [pin for pin in rank_suspects(trial.parting, trial.first, trial.second) if pin not in trial.pins]
            needed = self._explain(trial, suspects)
            if not needed or (after := self._try(trial.pins.union(needed))) is None:
                return Outcome(culprits, trial, suspects if self._try(trial.pins.union(suspects)) else [])
            culprits += [Culprit(pin, trial) for pin in needed]
            trial = after
        return self._drop_bystanders(culprits, trial)

    def _explain(self, trial: Trial, suspects: list[Pin]) -> list[Pin]:
        """The fewest suspects that must be pinned for this difference to go."""
        for pin in suspects[:_TRIED_ALONE]:
            if self._helps(trial, [pin]):
                return [pin]
        if not suspects:
            return []
        if self._try(trial.pins.union(suspects)) is None:  # Together they break the script.
            return next(([pin] for pin in suspects if self._helps(trial, [pin])), [])
        needed: list[Pin] = []
        while self._helps(trial, [*needed, *suspects]) and not (needed and self._helps(trial, needed)):
            # The last of the shortest prefix that helps is needed.
            count = bisect.bisect_left(
                range(1, len(suspects)), True, key=lambda size: self._helps(trial, [*needed, *suspects[:size]])
            )
            needed, suspects = [suspects[count], *needed], suspects[:count]
        return needed

    def _helps(self, trial: Trial, pins: Iterable[Pin]) -> bool:
        after = self._try(trial.pins.union(pins))
        if after is None or trial.parting is None or (trial.first.steps() and not after.first.steps()):
            return False
        return after.parting is None or after.parting.is_past(trial.parting)

    def _drop_bystanders(self, culprits: list[Culprit], last: Trial) -> Outcome:
        """A difference may have moved on by chance, so each cause but the last must show that it is still needed."""
        for culprit in culprits[:-1] if last.parting is None else []:
            without = self._try(last.pins - {culprit.pin})
            if without and without.parting is None:
                culprits, last = [other for other in culprits if other is not culprit], without
        return Outcome(culprits, last, [])

    def _try(self, pins: frozenset[Pin]) -> Trial | None:
        """None if the script does not run so."""
        if pins not in self._trials:
            purpose = f"with {_describe_pins(sorted(pins - self._base.pins, key=str))}"
            try:
                first = self._first_under(pins, purpose)
                second = self._runner.run(purpose, replace(self._other, pins=pins))
            except NoVerdictError:
                self._trials[pins] = None
                self._runner.tell("  It does not finish so.")
            else:
                trial = self._trials[pins] = Trial(pins, first, second, find_parting(first, second))
                self._runner.tell(f"  {summarise(trial.parting)}")
                second.discard_logs()
        return self._trials[pins]

    def _first_under(self, pins: frozenset[Pin], purpose: str) -> Run:
        """A pin that only replays the first run's entropy would give that run again, so it is not made twice."""
        kept = self._base.pins.union(pin for pin in pins if not self._is_replayed(pin))
        if kept not in self._firsts:
            self._firsts[kept] = self._runner.run(purpose, replace(self._base, pins=pins))
        return self._firsts[kept]

    def _is_replayed(self, pin: Pin) -> bool:
        first = self._parted.first
        is_elsewhere = any(seen.what == pin.what and seen.process != "main" for seen in first.sightings)
        return SOURCES[pin.what].is_replayed and not is_elsewhere and not first.notes["new-python"]

    def first_line_that_matters(self, culprit: Culprit, lines: Sequence[Sighting], last: Trial) -> Sighting | None:
        """Of the lines that use a source: with all else pinned, let some differ, and see whether the runs part."""

        def matter(count: int) -> bool:
            spared = frozenset(Pin(line.what, line.file, line.line) for line in lines[:count])
            try:
                run = self._runner.run(
                    "to find the line", replace(self._other, variant=0, pins=last.pins, spared=spared)
                )
            except NoVerdictError:
                return True
            parting, before = find_parting(last.first, run), culprit.before.parting
            if parting is None or before is None or (parting.reaches == "read" and before.reaches != "read"):
                return False
            return last.parting is None or not parting.is_past(before)

        index = bisect.bisect_left(range(1, len(lines) + 1), True, key=matter)
        return lines[index] if index < len(lines) else None

    def repeat_kernel(self, trial: Trial) -> dict[str, float] | None:
        """How much the kernel at which the runs part varies on the very same inputs, if it does."""
        if trial.parting is None or trial.parting.origin is None:
            return None
        site, shape = trial.parting.origin.record.site, trial.parting.origin.record.shape
        repeat = (site.operator, site.file, site.line, site.backward, shape)
        try:
            run = self._runner.run(f"repeating {site.operator}", replace(self._base, pins=trial.pins, repeat=repeat))
        except NoVerdictError:
            return None
        return next(iter(run.notes["variation"]), None)


def _describe_pins(pins: Sequence[Pin]) -> str:
    phrases = list(dict.fromkeys(SOURCES[pin.what].pinned for pin in pins))
    return ", ".join(phrases) if len(phrases) <= 3 else f"{len(pins)} sources pinned"
