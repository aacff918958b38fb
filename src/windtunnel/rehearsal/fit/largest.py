"""The largest value of one of a script's arguments, most often the batch size, at which the job fits."""

from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from windtunnel.analysis.memory import CONTEXT_BYTES, usable_bytes
from windtunnel.core.results.codes import Code
from windtunnel.core.results.run import Fit, RunReport
from windtunnel.rehearsal.attempt import Output, Setup
from windtunnel.rehearsal.fit.findings import fit_findings
from windtunnel.rehearsal.fit.forecast import LARGEST_VALUE, Footprint, Forecast
from windtunnel.rehearsal.fit.option import find_varied
from windtunnel.rehearsal.fit.search import Bracket
from windtunnel.rehearsal.fit.trials import Trials
from windtunnel.rehearsal.progress import SILENT, Progress
from windtunnel.rehearsal.rehearse import Rehearsed

# Not 1: batch norm refuses it, and views stand in for copies that every larger batch makes.
_FIRST_VALUE = 2
_HEADROOM_SHARE = 0.1
_RECOMMENDATIONS_TRIED = 3
_SHORTFALL_SHARE = 0.8


@dataclass(frozen=True)
class Search:
    option: str
    """`--batch-size`, `key=`, or `{}`."""
    most: int | None = None


@dataclass(frozen=True)
class Searched:
    fit: Fit
    rehearsed: Rehearsed
    """At `fit.reported_value`, for `report_on`."""


def find_largest_fit(setup: Setup, search: Search, output: Output = "none", progress: Progress = SILENT) -> Searched:
    """Only the first rehearsal's own output goes to `output`."""
    varied = find_varied(search.option, setup.job)
    trials = Trials(setup, varied, output, progress)
    most = min(search.most or LARGEST_VALUE, LARGEST_VALUE)
    bracket = _narrow(trials, setup, min(max(varied.given or 0, _FIRST_VALUE), most), most)
    if bracket.outcomes.get(1) == "out-of-memory" and not bracket.low:
        # The script may fill the card on purpose, to see what it holds, and catch the error.
        trials.raises_errors = True
        if trials.make(1).outcome == "fits":
            bracket = _narrow(trials, setup, min(_FIRST_VALUE, most), most)
    fit = _conclude(trials, bracket, setup, varied.name)
    if fit.largest:
        fit = replace(fit, recommended=_recommend(trials, fit.largest, setup), trials=list(trials.made.values()))
    return Searched(fit, trials.best[1])


def add_fit(report: RunReport, fit: Fit) -> RunReport:
    """`report` is on the search's own rehearsal."""
    # At the limit the margin is narrow by design, and the recommendation is the answer to that.
    others = [each for each in report.findings if each.code != Code.NARROW_MARGIN or not fit.recommended]
    return replace(report, largest_fit=fit.largest, fit=fit, findings=[*fit_findings(fit), *others])


def _narrow(trials: Trials, setup: Setup, first: int, most: int) -> Bracket:
    bracket = Bracket(most)
    value: int | None = first

    def forecast() -> int | None:
        foreseen = trials.forecast(near=next(reversed(bracket.outcomes)))
        guess = foreseen.largest_on(setup.gpu) if foreseen else None
        return None if guess == LARGEST_VALUE else guess

    while value:
        bracket.outcomes[value] = trials.make(value).outcome
        fitting = [trials.footprints[each] for each, outcome in sorted(bracket.outcomes.items()) if outcome == "fits"]
        bracket.flat = {larger.value for smaller, larger in pairwise(fitting) if not larger.outgrows(smaller)}
        value = bracket.next_value(forecast) or _second_look(fitting, bracket)
    return bracket


def _second_look(fitting: list[Footprint], bracket: Bracket) -> int | None:
    """An upper bound that fits with far less memory than small values foretold may lie beyond the data."""
    if len(fitting) != 3 or bracket.low != bracket.most or bracket.flat:
        return None
    first, second, top = fitting
    foretold_bytes = Forecast(second, first).peak_bytes(top.value)
    lower = int(_SHORTFALL_SHARE * top.value)
    return lower if lower > second.value and top.peak_bytes < _SHORTFALL_SHARE * foretold_bytes else None


def _conclude(trials: Trials, bracket: Bracket, setup: Setup, name: str) -> Fit:
    limit = bracket.limit()
    fit = Fit(
        option=name,
        largest=None if limit in ("no-effect", "levels-off") else bracket.low or None,
        limited_by=limit,
        reported_value=trials.best[0],
        trials=list(trials.made.values()),
    )
    # The peak that matters is the one that passes the card's size. Where memory levels off, only small values tell.
    near = 1 if limit == "levels-off" else bracket.high if limit == "memory" and bracket.high else bracket.low
    forecast = trials.forecast(near)
    if forecast is None or limit == "no-effect":
        return fit
    base, per_sample = forecast.base, max(forecast.bytes_per_unit(), 0)
    fixed = base.peak_bytes - per_sample * base.value
    if fixed >= 0:  # Else memory is far from a line.
        fit = replace(fit, fixed_bytes=fixed + CONTEXT_BYTES, bytes_per_sample=per_sample)
    if limit not in ("memory", "growth") and 0 < (projected := forecast.largest_on(setup.gpu)) < LARGEST_VALUE:
        fit = replace(fit, projected=projected)
    return fit


def _recommend(trials: Trials, largest: int, setup: Setup) -> int | None:
    """Rehearsed too, since fragmentation can refuse a value below one that fits."""
    budget = (1 - _HEADROOM_SHARE) * setup.gpu.capacity_bytes
    only_powers_of_two = any(each.outcome == "failed" for each in trials.made.values())
    value = largest
    for _ in range(_RECOMMENDATIONS_TRIED + 1):
        trial = trials.made.get(value) or trials.make(value)
        needed = trial.needed_bytes or usable_bytes(setup.gpu)
        if trial.outcome == "fits" and needed <= budget:
            return value
        if forecast := trials.forecast(near=value):
            value = min(value, forecast.largest_within(int(forecast.peak_bytes(value) - (needed - budget))) + 1)
        if not (value := _round_down(value - 1, only_powers_of_two=only_powers_of_two)):
            break
    return None


def _round_down(value: int, *, only_powers_of_two: bool) -> int:
    """To at most four leading bits, and from 32 up to a multiple of 8, which suits the Tensor Cores."""
    unit = 1 << max(value.bit_length() - (1 if only_powers_of_two else 4), 3 if value >= 32 else 0)
    return value - value % unit
