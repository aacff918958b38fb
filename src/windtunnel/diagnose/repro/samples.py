"""The size of a difference, from the values that were sampled."""

import math
import struct
from collections.abc import Sequence

from windtunnel.core.results.repro import LossGap, Size

_FORMATS = {
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
    "bool": "B",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
}
_GROWTH_POINTS = 6


def decode(dtype: str, sample: bytes) -> list[float]:
    """Nothing for a dtype that we cannot read."""
    if dtype == "bfloat16":  # The upper half of a float32.
        dtype, sample = "float32", b"".join(b"\0\0" + sample[at : at + 2] for at in range(0, len(sample), 2))
    if dtype not in _FORMATS or len(sample) % struct.calcsize(_FORMATS[dtype]):
        return []
    return [float(value) for (value,) in struct.iter_unpack("<" + _FORMATS[dtype], sample)]


def gap(first: float, second: float) -> float:
    """Two NaNs are equal, and a NaN is infinitely far from a number."""
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    return math.inf if math.isnan(first - second) else abs(first - second)


def largest(values: Sequence[float]) -> float:
    return max((abs(value) for value in values if math.isfinite(value)), default=0.0)


def measure(first: Sequence[float], second: Sequence[float]) -> Size | None:
    """None where the samples show nothing."""
    gaps = list(map(gap, first, second))
    if len(first) != len(second) or not any(gaps):
        return None
    return Size(
        absolute=max(gaps),
        relative=max(gaps) / (largest([*first, *second]) or 1.0),
        differing_values=sum(map(bool, gaps)),
        compared_values=len(gaps),
    )


def loss_growth(first: Sequence[float], second: Sequence[float], first_step: int = 1) -> list[LossGap]:
    pairs = list(zip(first, second, strict=False))
    start = next((number for number, pair in enumerate(pairs) if gap(*pair)), None)
    if start is None:
        return []
    span = len(pairs) - start
    chosen = sorted({start + round(span ** (point / (_GROWTH_POINTS - 1))) - 1 for point in range(_GROWTH_POINTS)})
    return [
        LossGap(step=at + first_step, first=a, second=b, relative=gap(a, b) / (largest([a, b]) or 1.0))
        for at in chosen
        for a, b in [pairs[at]]
    ]
