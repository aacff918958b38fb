"""Sums, norms and extremes, scans and sorts."""

from math import log2

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.tensors import largest, moved_bytes
from windtunnel.core.trace.shared import Kernel

# A reduction keeps four loads in flight for each thread: about half the cost of an element that is loaded alone.
REDUCTION_CYCLES = 0.35
_RESULT_CYCLES = 4.0
_SCAN_CYCLES = 1.5
_LONGEST_SORT_IN_A_BLOCK = 4096
_RADIX_BITS = 8


def reduction_seconds(kernel: Kernel, card: Card) -> float:
    cycles = largest(kernel).numel * REDUCTION_CYCLES + kernel.outputs[0].numel * _RESULT_CYCLES
    return card.streaming_seconds(moved_bytes(kernel), cycles)


def scan_seconds(kernel: Kernel, card: Card) -> float:
    return card.streaming_seconds(moved_bytes(kernel), largest(kernel).numel * _SCAN_CYCLES)


def sort_seconds(kernel: Kernel, card: Card) -> float:
    """Short rows are sorted inside an SM. Long ones go through memory once for each digit of the key."""
    keys, dim = largest(kernel), kernel.arguments.get("dim")
    length = keys.shape[dim] if keys.shape and isinstance(dim, int) else keys.numel
    if length <= _LONGEST_SORT_IN_A_BLOCK:
        return card.streaming_seconds(moved_bytes(kernel), keys.numel * log2(length + 1) * REDUCTION_CYCLES)
    if kernel.name == "sort":
        return radix_sort_seconds(keys.numel, 8 * keys.item_bytes, card)
    digits = 8 * keys.item_bytes / _RADIX_BITS  # A selection only counts the keys.
    return card.streaming_seconds(keys.size_bytes * (digits + 1), keys.numel * digits * REDUCTION_CYCLES)


def radix_sort_seconds(count: int, key_bits: int, card: Card) -> float:
    """Each key is moved with its 64-bit index."""
    digits = -(-key_bits // _RADIX_BITS)
    return digits * card.streaming_seconds(2 * count * (8 + key_bits / 8), count * _SCAN_CYCLES)
