"""The cheapest changes that would make a job fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from math import prod

from windtunnel.analysis.advice.remedies import Remedy, list_remedies
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.memory.lifetimes import Life, find_peak
from windtunnel.core.results.advice import CHANGES
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import join_fixes
from windtunnel.core.trace.entries import MemoryFraction
from windtunnel.core.units.numbers import format_bytes

# For the error of an estimate.
_HEADROOM = 1.06
_MAX_WAYS = 3


def how_to_fit(job: Subject) -> Iterator[Finding]:
    """The cheapest way is a warning. The others follow as `info`, each with its own fix."""
    memory = job.memory
    # Without a steady step, the need is only known to be at least this much.
    if memory.fits is not False or memory.growth or memory.needed_bytes <= _room(job) or not job.steps.steady_spans:
        return
    for number, (way, needed) in enumerate(_cheapest_ways(job)):
        fix = join_fixes(*(each.fix for each in way))
        changes = [change.name for change in fix.changes if change.name in CHANGES]
        *others, last = (each.words for each in way)
        name = f"{', '.join(others)} and {last}" if others else last
        claim = f"It should {'also ' * bool(number)}fit with {name}, at about {format_bytes(needed)}."
        yield Finding(
            code=Code.HOW_TO_FIT,
            severity="info" if number else "warning",
            message=f"{claim} {fix.caution}".rstrip(),
            fix=fix,
            gain=Gain(
                memory_bytes=memory.needed_bytes - needed,
                change=",".join(changes) if len(changes) == len(way) else None,
            ),
        )


def _cheapest_ways(job: Subject) -> list[tuple[Sequence[Remedy], int]]:
    """Sets of remedies that are enough, none of which holds another, each with the capacity that it needs."""
    lives, room = _near_the_peaks(job), _room(job)
    remedies, (whole, peak) = list(list_remedies(job)), find_peak(lives)
    # Most sets fail at today's peak already, which is quick to tell from its bytes by the shares that are left of them.
    at_peak: Counter[tuple[float, ...]] = Counter()
    for life in filter(lambda life: life.spans(peak), lives):
        at_peak[tuple(each.resize(life) * (each.starts.get(life, peak) <= peak) for each in remedies)] += (
            life.size_bytes
        )

    def need(chosen: Sequence[Remedy], tensor_bytes: float) -> int:
        """The gaps between tensors shrink with the tensors."""
        reserved = job.allocator_bytes - sum(each.saves_bytes for each in chosen)
        return job.outside_bytes + round(reserved * (tensor_bytes + sum(each.adds_bytes for each in chosen)) / whole)

    sets = [each for size in (1, 2, 3, 4) for each in combinations(remedies, size) if len(_kinds(each)) == size]
    ways: list[tuple[Sequence[Remedy], int]] = []
    for chosen in sorted(sets, key=lambda each: sum(remedy.cost for remedy in each)):
        most = room / (1 if all(each.saves_bytes for each in chosen) else _HEADROOM)
        least = sum(size * prod(shares[remedies.index(each)] for each in chosen) for shares, size in at_peak.items())
        is_new = len(ways) < _MAX_WAYS and not any(_kinds(way) <= _kinds(chosen) for way, _ in ways)
        if is_new and need(chosen, least) <= most:
            starts = {life: start for each in chosen for life, start in each.starts.items()}
            needed = need(chosen, find_peak(lives, partial(_share_left, chosen), starts)[0])
            ways += [(chosen, needed)] * (needed <= most)
    return ways


def _room(job: Subject) -> float:
    """The card, or the part of it that the script allows itself."""
    fraction = next((each.fraction for each in reversed(job.trace.of(MemoryFraction))), 1)
    return min(job.memory.capacity_bytes, fraction * job.memory.capacity_bytes + job.outside_bytes)


def _near_the_peaks(job: Subject) -> list[Life]:
    """What is alive in the step of the peak. Other steps are like it, and each set of remedies goes over these."""
    ends, peak = job.steps.ends, job.peak_position
    start = max((end for end in ends if end < peak), default=0)
    stop = min((end for end in ends[1:] if end >= peak), default=len(job.trace))
    least_bytes = job.memory.peak_allocated_bytes >> 16
    return [life for life in job.lives if life.end > start and life.start < stop and life.size_bytes > least_bytes]


def _share_left(remedies: Sequence[Remedy], life: Life) -> float:
    return prod(each.resize(life) for each in remedies)


def _kinds(remedies: Sequence[Remedy]) -> set[str]:
    return {each.kind or each.words for each in remedies}


RULES = (how_to_fit,)
