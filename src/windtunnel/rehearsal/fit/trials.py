"""The rehearsals of one search."""

from dataclasses import replace

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.run import FitTrial, Outcome
from windtunnel.rehearsal.attempt import Output, Setup
from windtunnel.rehearsal.failures import find_failure
from windtunnel.rehearsal.fit.forecast import Footprint, Forecast
from windtunnel.rehearsal.fit.option import Varied
from windtunnel.rehearsal.full_card import positions_with
from windtunnel.rehearsal.progress import Progress
from windtunnel.rehearsal.rehearse import Rehearsed, observe, report_on
from windtunnel.rehearsal.settling import settled_attempt

_OUTCOMES: dict[bool | None, Outcome] = {True: "fits", False: "out-of-memory", None: "no-verdict"}
# A loop that waits for a batch larger than its data never ends, so a later rehearsal has a limit even unasked.
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 120, 20
_LEAST_BASELINE_RATIO = 1.25


class Trials:
    def __init__(self, setup: Setup, varied: Varied, output: Output, progress: Progress) -> None:
        self.made: dict[int, FitTrial] = {}
        self.footprints: dict[int, Footprint] = {}
        self.best: tuple[int, Rehearsed]
        """The largest value that fits, else the smallest of all."""
        self.raises_errors = False
        """Whether the script is given its out-of-memory errors, which takes two rehearsals for each value too large."""
        self._setup, self._varied, self._output, self._progress = setup, varied, output, progress
        self._slowest_seconds = 0.0
        self._has_stepped = False

    def make(self, value: int) -> FitTrial:
        """A failure of the first rehearsal is raised, since nothing suggests that the value is its cause."""
        self._progress.begin(
            f"with {self._varied.name} at {value:,}", is_silent=bool(self.made) or self._output == "none"
        )
        try:
            trial = self._judge(value, self._rehearse(value))
        except NoVerdictError as error:
            if not self.made:
                message = f"With {self._varied.name} at {value}: {error}"
                raise NoVerdictError(message, file=error.file, line=error.line) from None
            trial = FitTrial(value=value, outcome="failed", error=str(error))
        self.made[value] = trial
        self._progress.tried(self._varied.name, trial)
        return trial

    def forecast(self, near: int) -> Forecast | None:
        """From the nearest rehearsal, and one far enough from that for varying lengths not to drown the slope."""
        if len(self.footprints) < 2:
            return None
        base = min(self.footprints, key=lambda value: _ratio(value, near))
        others = sorted(self.footprints.keys() - {base}, key=lambda value: _ratio(value, base))
        other = next((value for value in others if _ratio(value, base) >= _LEAST_BASELINE_RATIO), others[-1])
        return Forecast(self.footprints[base], self.footprints[other])

    def _rehearse(self, value: int) -> Rehearsed:
        setup = replace(self._setup, job=self._varied.at(value))
        output = "none" if self.made else self._output
        if self.made and setup.limits.seconds is None:
            seconds = _PATIENCE_SECONDS + _PATIENCE_FACTOR * self._slowest_seconds
            setup = replace(setup, limits=replace(setup.limits, seconds=seconds))
        if self.raises_errors:
            return observe(setup, output)
        setup, seen = settled_attempt(setup, output, self._progress, errors_to_raise=0)
        self._setup = replace(self._setup, compile_failure=setup.compile_failure)
        overflows = positions_with(seen, "overflowed")
        if not overflows and (failure := find_failure(seen, setup)):
            raise failure
        return Rehearsed(setup, seen, overflows[0] if overflows else None)

    def _judge(self, value: int, rehearsed: Rehearsed) -> FitTrial:
        seen, report = rehearsed.seen, report_on(rehearsed)
        fits = report.memory.fits
        if fits is not False and self._has_stepped and not seen.steps.ends:
            raise NoVerdictError("The script took no step. Its data may be too few for one such batch.")
        self._has_stepped |= bool(seen.steps.ends)
        self._slowest_seconds = max(self._slowest_seconds, seen.child.seconds)
        if report.stopped_by != "failure":
            self.footprints[value] = Footprint(value, seen)
        fitting = [each.value for each in self.made.values() if each.outcome == "fits"]
        if value > max(fitting, default=0) if fits else not fitting:
            self.best = value, rehearsed
        return FitTrial(value=value, outcome=_OUTCOMES[fits], needed_bytes=report.memory.needed_bytes)


def _ratio(one: int, other: int) -> float:
    return max(one, other) / max(min(one, other), 1)
