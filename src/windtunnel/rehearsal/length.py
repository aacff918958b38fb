"""How many steps the whole job takes: from what the user gave, else from what the script showed."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from math import ceil
from statistics import median

from windtunnel.analysis.cost import Length, WholeLength
from windtunnel.core.results.run import Time
from windtunnel.core.trace.entries import Batch, PlannedSteps, Schedule, StepEnds
from windtunnel.core.trace.growth import HORIZON_STEPS
from windtunnel.core.trace.parallelism import find_parallelism
from windtunnel.core.units.counts import format_count
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.ranks import is_alone, trains_apart

# A scheduler that stands still while we watch is stepped by the epoch. One this long rather waits for a warm-up.
_MOST_EPOCHS = 1000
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
        elif 0 < left <= _MOST_EPOCHS:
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
