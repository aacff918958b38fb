"""The buffer through which the blocks of a CUDA reduction pass their partial results.

It is large when few outputs each gather many rows, as in a bias's gradient. The launch shape that decides it is worked
out as in `setReduceConfig` of PyTorch's `Reduce.cuh`. It depends on the number of SMs, and both processes know how, so
that a trace can be carried to a card with another number.
"""

from collections.abc import Sequence
from math import ceil, gcd, prod
from typing import Any, NamedTuple

_BLOCK_THREADS, _WARP_THREADS, _FLOAT_BYTES = 512, 32, 4
_MIN_PER_THREAD, _MAX_PER_THREAD = 16, 256
TYPICAL_SM_COUNT = 132
"""The cards whose count no source gives are all of the largest kind."""


class Staging(NamedTuple):
    columns: int
    per_thread: int
    block_threads: int
    bytes_per_block: int

    def size_bytes(self, sm_count: int, capability: tuple[int, int]) -> int:
        resident = sm_count * (threads_per_sm(capability) // self.block_threads)
        if self.columns > resident:
            return 0
        wanted = min(ceil(resident / self.columns), ceil(self.per_thread / _MIN_PER_THREAD))
        blocks = max(wanted, ceil(self.per_thread / _MAX_PER_THREAD))
        return self.bytes_per_block * blocks if blocks > 1 else 0


def find_staging(shape: Sequence[int], stride: Sequence[int], dims: Any, result_item_bytes: int) -> Staging | None:
    """None where the reduction runs along memory: the buffer then holds a few values for each output."""
    reduced = {dim % max(len(shape), 1) for dim in ([dims] if isinstance(dims, int) else dims or range(len(shape)))}
    axes = sorted((step, n, dim in reduced) for dim, (step, n) in enumerate(zip(stride, shape, strict=True)) if n > 1)
    if 0 in shape or not axes or axes[0][2]:
        return None
    outputs = prod(n for _, n, is_reduced in axes if not is_reduced)
    rows = prod(shape) // outputs
    vector = gcd(4, axes[0][1]) if axes[0][0] == 1 else 1
    width, height = _block_shape(outputs // vector, rows, _BLOCK_THREADS // vector)
    per_thread = ceil(rows / height)
    if per_thread < _MAX_PER_THREAD:
        return None
    bytes_per_block = max(result_item_bytes, _FLOAT_BYTES) * outputs * width * vector
    return Staging(ceil(outputs // vector / width), per_thread, width * height, bytes_per_block)


def threads_per_sm(capability: tuple[int, int]) -> int:
    """From the CUDA Programming Guide's table of compute capabilities."""
    if capability == (7, 5):
        return 1024
    return 1536 if (8, 6) <= capability <= (8, 9) or capability[0] >= 11 else 2048


def _block_shape(across: int, down: int, threads: int) -> tuple[int, int]:
    across, down = (min(1 << (n.bit_length() - 1), threads) for n in (across, down))
    height = min(down, threads // min(across, _WARP_THREADS))
    return min(across, threads // height), height
