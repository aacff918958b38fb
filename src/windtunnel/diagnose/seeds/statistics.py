"""The t interval and the paired t-test.

Not a bootstrap: with the three to ten seeds that people can afford, its intervals are far too narrow.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence

from windtunnel.core.results.seeds import Comparison, SeedRun, Spread
from windtunnel.diagnose.seeds.student import chance_above, critical_value

LEVEL = 0.05
POWER = 0.8
MOST_SEEDS = 10_000
# Differences that agree to this share of the values themselves differ only by the rounding of the subtraction.
_ROUNDING = 1e-14


def summarise(runs: list[SeedRun]) -> Spread:
    values = [run.value for run in runs if run.value is not None]
    if len(values) < 2:
        return Spread(runs=runs, count=len(values), mean=values[0] if values else None)
    mean, std = statistics.mean(values), statistics.stdev(values)
    return Spread(runs=runs, count=len(values), mean=mean, std=std, interval=_interval(mean, std, len(values)))


def compare(pairs: Sequence[tuple[float, float]]) -> Comparison:
    """Test the second of each pair against the first."""
    count = len(pairs)
    differences = [second - first for first, second in pairs]
    # Where no seed moves either value there is no noise to judge by, and any difference would pass as certain.
    if len(set(pairs)) < 2:
        return Comparison(pairs=count, difference=differences[0] if pairs else None)
    mean, std = statistics.mean(differences), statistics.stdev(differences)
    rounding = _ROUNDING * max(abs(value) for pair in pairs for value in pair)
    if std > rounding:
        effect = abs(mean) / std
    else:
        std, effect = 0.0, math.inf if abs(mean) > rounding else 0.0
    p_value = 2 * chance_above(effect * math.sqrt(count), count - 1)
    return Comparison(
        pairs=count,
        difference=mean,
        interval=_interval(mean, std, count),
        p_value=p_value,
        significant=p_value < LEVEL,
        seeds_needed=seeds_needed(effect),
    )


def seeds_needed(effect: float) -> int | None:
    """The fewest pairs that detect a mean difference of `effect` standard deviations. None if over `MOST_SEEDS`."""
    counts = range(2, MOST_SEEDS + 1)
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
