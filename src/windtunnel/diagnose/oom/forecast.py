"""Memory as a fixed part plus a part per sample, and the batch that follows for a card."""

from math import floor
from statistics import linear_regression
from typing import NamedTuple

from windtunnel.core.hardware import Gpu
from windtunnel.core.results.oom import Forecast, Reading
from windtunnel.core.units.numbers import GIB

_TOLERANCE = 0.05
# A framework's own peak leaves out the context and the allocator's slack, so the cautious end allows for both.
_CONTEXT_BYTES = 0.7 * GIB
_SLACK_SHARE = 0.05


class Line(NamedTuple):
    fixed_bytes: int
    per_sample_bytes: int


def fit_line(readings: list[Reading]) -> Line | None:
    """None where the batches do not differ, or no job could give these readings."""
    points = [(reading.batch, reading.used_bytes) for reading in readings if reading.used_bytes]
    if len({batch for batch, _ in points}) < 2:
        return None
    slope, fixed = linear_regression([batch for batch, _ in points], [used for _, used in points])
    close = all(abs(fixed + slope * batch - used) <= _TOLERANCE * used for batch, used in points)
    if slope < 1 or fixed < -_TOLERANCE * min(used for _, used in points) or not close:
        return None
    return Line(max(round(fixed), 0), round(slope))


def forecast(gpu: Gpu, readings: list[Reading]) -> Forecast:
    """From the successes alone, so that a failure can be held against it."""
    own = [reading for reading in readings if reading.gpu == gpu.id]
    true = [reading for reading in readings if not reading.looks_preallocated]
    line = fit_line([reading for reading in true if reading in own]) or fit_line(true)
    at_least = max((_batch_at_least(gpu, reading) for reading in readings), default=0) or None
    if line is None:
        return Forecast(gpu=gpu.id, batch_at_least=at_least)
    fitted = max((reading.batch for reading in own if reading.used_bytes), default=0)
    low, high = (
        max(floor((room - line.fixed_bytes) / line.per_sample_bytes), fitted)
        for room in (_cautious_room(gpu), gpu.capacity_bytes)
    )
    return Forecast(
        gpu=gpu.id,
        fixed_bytes=line.fixed_bytes,
        per_sample_bytes=line.per_sample_bytes,
        largest_batch=low,
        largest_batch_range=(low, high),
        batch_at_least=at_least and min(at_least, low),
    )


def _batch_at_least(gpu: Gpu, reading: Reading) -> int:
    """The fixed part is never negative, so the batch can grow at least as the room does."""
    if reading.used_bytes is None:
        return 0
    if reading.looks_preallocated:
        # All that a pool shows is that the job fitted that card.
        scale = gpu.capacity_bytes / reading.capacity_bytes
    else:
        scale = max(_cautious_room(gpu) / reading.used_bytes, gpu.capacity_bytes >= reading.capacity_bytes)
    # Capacities are not known closely enough to tell 43.99 samples from 44.
    return floor(round(reading.batch * scale, 1)) if scale >= 1 else 0


def _cautious_room(gpu: Gpu) -> float:
    return (1 - _SLACK_SHARE) * gpu.capacity_bytes - _CONTEXT_BYTES
