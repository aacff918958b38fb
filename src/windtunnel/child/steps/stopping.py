"""When enough steps have been seen."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...core.trace.growth import HORIZON_STEPS, WINDOW_STEPS, growth_per_step
from ...core.trace.notes import StopReason

# Steps without a new peak before memory counts as steady: where all steps are alike, and where their sizes vary.
_QUIET_STEPS_IF_ALIKE, _QUIET_STEPS_IF_VARIED = 2, 12
MOST_STEPS = 60
# Batches of random size seldom show more distinct peaks than this in the last 24 of those steps.
_PEAKS_BY_CHANCE = 3
# Growth may yet stop, as a bounded queue's does, or reach the card's size. It is followed for some seconds.
_LAUNCHES_FOR_GROWTH = 200_000


class Sample(NamedTuple):
    """The state at the end of one step."""

    live_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    turnover_bytes: int
    launches: int


def reason_to_stop(samples: Sequence[Sample], limit_bytes: int) -> StopReason | None:
    if len(samples) <= _QUIET_STEPS_IF_ALIKE + 1:
        return None
    last = samples[-1]
    if growth := growth_per_step([each.live_bytes for each in samples[1:][-WINDOW_STEPS:]]):
        if len(samples) <= WINDOW_STEPS:
            return None
        room = limit_bytes - last.peak_reserved_bytes
        if room / growth > HORIZON_STEPS:
            return "steady"
        return "growth" if room < 0 or last.launches > _LAUNCHES_FOR_GROWTH else None
    recent = [each.turnover_bytes for each in samples[-_QUIET_STEPS_IF_ALIKE - 2 :]]
    are_alike = len({after - before for before, after in pairwise(recent)}) == 1
    # A script that keeps something only every few steps has rested in between.
    has_kept_more = any(after.live_bytes > before.live_bytes for before, after in pairwise(samples[1:][-MOST_STEPS:]))
    quiet = _QUIET_STEPS_IF_ALIKE if are_alike and not has_kept_more else _QUIET_STEPS_IF_VARIED
    if len(samples) > quiet and samples[-quiet - 1][1:3] == last[1:3]:
        return "steady"
    if len(samples) % MOST_STEPS:
        return None
    peaks = {each.peak_allocated_bytes for each in samples[-2 * _QUIET_STEPS_IF_VARIED :]}
    room = limit_bytes - last.peak_reserved_bytes
    is_trickle = (max(peaks) - min(peaks)) * HORIZON_STEPS < room * 2 * _QUIET_STEPS_IF_VARIED
    return "budget" if len(peaks) > _PEAKS_BY_CHANCE and not is_trickle else "steady"
