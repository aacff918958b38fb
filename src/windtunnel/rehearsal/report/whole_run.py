"""From the steps that were rehearsed to the length, time and cost of the whole job."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from math import ceil
from statistics import median

from msgspec.structs import replace

from windtunnel.analysis.cost import Length, Terms, WholeLength, cost_of_steps
from windtunnel.analysis.cost.pricing import describe_price
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, by_severity
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import RunReport, Time
from windtunnel.core.trace.entries import Batch, PlannedSteps, Schedule, StepEnds
from windtunnel.core.trace.growth import HORIZON_STEPS
from windtunnel.core.trace.parallelism import find_parallelism
from windtunnel.core.units.counts import format_count
from windtunnel.core.units.numbers import format_seconds
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.command import leaves_work_out
from windtunnel.rehearsal.report.ranks import is_alone, trains_apart

# A scheduler that stands still while we watch is stepped by the epoch. One this long rather waits for a warm-up.
_MAX_EPOCHS = 1000
# The rate of growth comes from a few steps, and fragmentation adds to it.
_GROWTH_MARGIN = 2


class UnknownLengthError(Exception):
    """The length was given in a unit that this script does not show. The message says why."""


def find_length(
    seen: Attempt, time: Time, gpu_count: int, given: Length, batch_factor: float = 1
) -> WholeLength | None:
    """`batch_factor` is how many of the rehearsed steps' samples one real step takes."""
    if given.steps:
        return WholeLength(given.steps, "as given")
    if given.tokens:
        if not time.tokens_per_step:
            raise UnknownLengthError("no step looks tokens up in an embedding")
        per_step = time.tokens_per_step * _replicas(seen, gpu_count) * batch_factor
        return WholeLength(ceil(given.tokens / per_step), f"of {format_count(per_step)} tokens")
    if given.epochs:
        per_epoch = steps_per_epoch(seen, batch_factor)
        return WholeLength(ceil(given.epochs * per_epoch), f"{per_epoch:,} an epoch")
    return _read_from_script(seen)


def growth_horizon(seen: Attempt, time: Time, gpu_count: int, given: Length) -> int:
    """The step before which a card that is filling up puts the verdict in doubt."""
    try:
        length = find_length(seen, time, gpu_count, given)
    except UnknownLengthError:
        length = None
    if length is None:
        return HORIZON_STEPS
    return max(_GROWTH_MARGIN * length.steps, 0 if length.is_sure else HORIZON_STEPS)


def steps_per_epoch(seen: Attempt, batch_factor: float = 1) -> int:
    """By the loader that feeds the most steps. An evaluation's feeds few, though with many batches."""
    by_step = [Counter(each for each in step if type(each) is Batch) for step in seen.trace.steady_steps]
    fed = Counter(batch for step in by_step for batch in step)
    if not fed:
        raise UnknownLengthError("no step takes its batch from a DataLoader")
    batch = max(fed, key=lambda each: (fed[each], each.per_epoch or 0))
    if not batch.per_epoch:
        raise UnknownLengthError("its DataLoader has no length")
    return ceil(batch.per_epoch / (median(step[batch] for step in by_step if batch in step) * batch_factor))


def _read_from_script(seen: Attempt) -> WholeLength | None:
    if seen.end and seen.end.reason == "script-ended" and seen.steps.ends:
        return WholeLength(len(seen.steps.ends), "all that the script takes")
    watched = seen.trace[: max(seen.steps.ends, default=0)]
    if planned := next((each for each in reversed(watched) if type(each) is PlannedSteps), None):
        return WholeLength(planned.steps, f"by {planned.library}") if planned.steps > 0 else None
    # The longest, since a shorter one may cover only a phase.
    return max(_scheduled(seen), key=lambda each: each.steps, default=None)


def _scheduled(seen: Attempt) -> Iterator[WholeLength]:
    positions: dict[tuple[str, int], list[int]] = {}
    for start, end in pairwise([0, *seen.steps.ends]):
        # The last of each kind, since two optimizers may have the same schedule.
        latest = {each[:2]: each.position for each in seen.trace[start:end] if type(each) is Schedule}
        for key, position in latest.items():
            positions.setdefault(key, []).append(position)
    for (name, length), seen_at in positions.items():
        moves = [after - before for before, after in pairwise(seen_at)]
        if not moves or seen_at[-1] > length:
            continue
        left = length - seen_at[0]
        # Accelerate moves a scheduler once for each rank, and some loops once for each micro-batch.
        if (rate := median(moves)) >= 1:
            yield WholeLength(ceil(left / rate), f"by its {name}", is_sure=False)
        elif 0 < left <= _MAX_EPOCHS:
            try:
                yield WholeLength(left * steps_per_epoch(seen), f"{left:,} epochs, by its {name}", is_sure=False)
            except UnknownLengthError:
                continue


def _replicas(seen: Attempt, gpu_count: int) -> int:
    parallelism = find_parallelism(seen.trace.steady_steps, gpu_count)
    if parallelism.is_pipelined:
        raise UnknownLengthError("ranks pass activations along, so it is not clear how many share a batch")
    return 1 if is_alone(seen) or trains_apart(seen) else parallelism.replicas


def micro_batches_per_step(seen: Attempt) -> float:
    """As the script stands: its backward passes to an update."""
    counts = [
        sum(type(each) is StepEnds and each.kind == "backward" for each in step) for step in seen.trace.steady_steps
    ]
    return (median(counts) or 1) if counts and seen.steps.kind == "optimizer" else 1


def add_cost(report: RunReport, seen: Attempt, gpu: Gpu, terms: Terms) -> RunReport:
    """The report with the cost of the whole job. A job that does not fit has none."""
    if report.memory.fits is False:
        return report
    findings, assumptions = [], [*report.assumptions]
    try:
        length = find_length(seen, report.time, report.gpu_count, terms.length) if report.time.step_seconds else None
    except UnknownLengthError as error:
        length = None
        message = f"{'--tokens' if terms.length.tokens else '--epochs'} cannot be turned into steps: {error}."
        findings = [
            Finding(code=Code.LENGTH_UNKNOWN, severity="warning", message=message, fix=Fix("Give --total-steps."))
        ]
    allotted = seen.process.allocation_seconds if seen.process else None
    if length and allotted and terms.deadline_seconds is None:
        terms = dataclasses.replace(terms, deadline_seconds=allotted)
        assumptions.append(f"The deadline of {format_seconds(allotted)} is the Slurm job's --time.")
    costed = cost_of_steps(report.time, length, gpu, report.gpu_count, terms)
    findings += costed.findings
    has_limits = terms.deadline_seconds is not None or terms.budget is not None
    # What the user asked about comes before advice of the same weight, and never before another error.
    errors = [each for each in (*report.findings, *findings) if each.severity == "error"]
    others = by_severity(each for each in (*findings, *report.findings) if each not in errors)
    return replace(
        report,
        findings=errors + others,
        time=replace(report.time, total_seconds=costed.total_seconds),
        cost=_unjudged(costed.cost) if has_limits and leaves_work_out(seen) else costed.cost,
        assumptions=[
            *assumptions,
            *(_assumptions(costed.cost, report.time, gpu, terms) if report.time.step_seconds else ()),
        ],
    )


def _unjudged(cost: Cost) -> Cost:
    """Totals that leave work out can miss a limit, but cannot be said to meet it."""
    return replace(cost, meets_limits=cost.meets_limits and None)


def _assumptions(cost: Cost, time: Time, gpu: Gpu, terms: Terms) -> Iterator[str]:
    if cost.price is None:
        yield f"There is no cost, since {terms.prices.why_none(gpu)}. Give --price."
    elif cost.price.sources:
        yield describe_price(cost.price, terms.prices.currency)
    if cost.total_steps is None:
        yield "The length of the run is unknown. Give --total-steps, --tokens or --epochs for its totals."
    elif len(cost.lines) == 1:
        yield "The totals count steps alone: no start-up, evaluation, saving or restarts. --help lists the extras."
    if time.starved_step_seconds and time.step_seconds and not terms.extras.data_stalls:
        share = time.starved_step_seconds / time.step_seconds - 1
        yield f"The cost leaves out waiting for data. At this machine's pace that would be --data-stalls {share:.0%}."
