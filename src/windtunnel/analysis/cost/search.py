"""Bisection."""

from bisect import bisect_left
from collections.abc import Callable
from math import sqrt


def largest(holds: Callable[[float], bool], low: float, high: float) -> float | None:
    """The largest value between two positive bounds of which something holds, given that it holds of all smaller."""
    if not holds(low):
        return None
    for _ in range(60):
        middle = sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """The smallest count that is enough. It climbs in small steps, since far more may again be too many."""
    low, high = 1, 1
    while not is_enough(high):
        if high >= most:
            return None
        low, high = high + 1, min(high + high // 8 + 1, most)
    return low + bisect_left(range(low, high), True, key=is_enough)
