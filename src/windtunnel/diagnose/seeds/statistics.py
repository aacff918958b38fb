"""The t interval and the paired t-test.

Not a bootstrap: with the three to ten seeds that people can afford, its intervals are far too narrow.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from windtunnel.core.results.seeds import PairedComparison, SeedRun, Spread

# Student's t distribution.
# SciPy has it, but installing SciPy upgrades NumPy, and that breaks the older training environments that we go into.
# The tests hold these functions to SciPy's.

_MAX_CRITICAL_VALUE, _RESOLUTION = 1000, 10**12


def chance_above(t: float, degrees: int, shift: float = 0.0) -> float:
    """That (Z + `shift`) / S exceeds `t`, where Z is normal and S² is chi-squared over its `degrees` of freedom.

    It is the normal tail averaged over S. In log S the integrand is a smooth bell, which an even grid sums to
    the precision of a float.
    """
    if math.isinf(t) or math.isinf(shift):
        return float(shift > t)
    width = 1 / math.sqrt(2 * degrees)
    spacing = min(width / 2, 0.05)
    # Far in the tail, all the chance lies where S is small.
    lowest = -math.log1p(t / math.sqrt(degrees)) - 30 / degrees - 8 * width
    total = chance = 0.0
    for point in range(math.floor(lowest / spacing), math.ceil(8 * width / spacing)):
        log_s = point * spacing
        weight = math.exp(degrees * (log_s - math.expm1(2 * log_s) / 2))
        total += weight
        chance += weight * math.erfc((t * math.exp(log_s) - shift) / math.sqrt(2)) / 2
    return chance / total


@cache
def critical_value(chance: float, degrees: int) -> float:
    """The t that is exceeded with this chance."""
    grid = range(_MAX_CRITICAL_VALUE * _RESOLUTION)
    return bisect_left(grid, True, key=lambda n: chance_above(n / _RESOLUTION, degrees) <= chance) / _RESOLUTION


LEVEL = 0.05
POWER = 0.8
MAX_SEEDS = 10_000
# Differences that agree to this share of the values themselves differ only by the rounding of the subtraction.
_ROUNDING = 1e-14


def summarise(runs: list[SeedRun]) -> Spread:
    values = [run.value for run in runs if run.value is not None]
    if len(values) < 2:
        return Spread(runs=runs, count=len(values), mean=values[0] if values else None)
    mean, std = statistics.mean(values), statistics.stdev(values)
    return Spread(runs=runs, count=len(values), mean=mean, std=std, interval=_interval(mean, std, len(values)))


def compare(pairs: Sequence[tuple[float, float]]) -> PairedComparison:
    """Test the second of each pair against the first."""
    count = len(pairs)
    differences = [second - first for first, second in pairs]
    # Where no seed moves either value there is no noise to judge by, and any difference would pass as certain.
    if len(set(pairs)) < 2:
        return PairedComparison(pairs=count, difference=differences[0] if pairs else None)
    mean, std = statistics.mean(differences), statistics.stdev(differences)
    rounding = _ROUNDING * max(abs(value) for pair in pairs for value in pair)
    if std > rounding:
        effect = abs(mean) / std
    else:
        std, effect = 0.0, math.inf if abs(mean) > rounding else 0.0
    p_value = 2 * chance_above(effect * math.sqrt(count), count - 1)
    return PairedComparison(
        pairs=count,
        difference=mean,
        interval=_interval(mean, std, count),
        p_value=p_value,
        significant=p_value < LEVEL,
        seeds_needed=seeds_needed(effect),
    )


def seeds_needed(effect: float) -> int | None:
    """The fewest pairs that detect a mean difference of `effect` standard deviations. None if over `MAX_SEEDS`."""
    counts = range(2, MAX_SEEDS + 1)
    index = bisect_left(counts, True, key=lambda count: _power(effect, count) >= POWER)
    return counts[index] if index < len(counts) else None


def _power(effect: float, count: int) -> float:
    # The far tail is left out: it adds under a millionth where the power is near 80%.
    return chance_above(_critical_t(count), count - 1, effect * math.sqrt(count))


def _interval(mean: float, std: float, count: int) -> tuple[float, float]:
    margin = _critical_t(count) * std / math.sqrt(count)
    return mean - margin, mean + margin


def _critical_t(count: int) -> float:
    return critical_value(LEVEL / 2, count - 1)
