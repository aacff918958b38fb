"""Student's t distribution.

SciPy has it, but installing SciPy upgrades NumPy, and that breaks the older training environments that we go into.
The tests hold these functions to SciPy's.
"""

import math
from bisect import bisect_left
from functools import cache

_LARGEST_CRITICAL_VALUE, _RESOLUTION = 1000, 10**12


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
    grid = range(_LARGEST_CRITICAL_VALUE * _RESOLUTION)
    return bisect_left(grid, True, key=lambda n: chance_above(n / _RESOLUTION, degrees) <= chance) / _RESOLUTION
