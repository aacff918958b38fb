"""Embeddings, gathers, scatters and pooling: kernels that touch only part of a tensor, or parts of it many times."""

from math import prod

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.elementwise import contiguous_copies_seconds
from windtunnel.analysis.timing.kernels.reduction import radix_sort_seconds
from windtunnel.analysis.timing.kernels.tensors import is_channels_last, largest, moved_bytes, reads, total_bytes
from windtunnel.core.trace.shared import Kernel

_ATOMIC_CYCLES = 2.0
_WINDOW_TAP_CYCLES = 0.15
# One block of threads sums the loss, so a row costs a share of one memory latency.
_LOSS_ROW_SECONDS = 2e-9


def gather_seconds(kernel: Kernel, card: Card) -> float:
    """It reads no more of its table than it writes."""
    output, (table, *indices) = kernel.outputs[0], reads(kernel)
    size_bytes = total_bytes([output, *indices]) + min(table.size_bytes, output.size_bytes)
    return card.streaming_seconds(size_bytes, output.numel * card.fit.jobs.unvectorised_cycles)


def scatter_seconds(kernel: Kernel, card: Card) -> float:
    """In place it touches only the elements that are indexed. Otherwise it first copies the rest."""
    target, *others = reads(kernel)
    count = max((each.numel for each in others), default=0)
    seconds = card.streaming_seconds(total_bytes(others) + 2 * count * target.item_bytes, count * _ATOMIC_CYCLES)
    if kernel.arguments.get("accumulate") or kernel.switches.get("deterministic"):  # Sorted, in place of atomics.
        indices = max((each.numel for each in others if "int" in each.dtype), default=0)
        seconds += radix_sort_seconds(indices, target.numel.bit_length(), card)
    return seconds + (0 if kernel.name.endswith("_") else card.memory_seconds(2 * target.size_bytes))


def embedding_backward_seconds(kernel: Kernel, card: Card) -> float:
    """It clears the whole table, sorts the indices, and sums the rows of each."""
    gradient, indices, table = kernel.arguments["grad_output"], kernel.arguments["indices"], kernel.outputs[0]
    sums = card.streaming_seconds(2 * gradient.size_bytes, gradient.numel * card.fit.jobs.unvectorised_cycles)
    sort = radix_sort_seconds(indices.numel, table.shape[0].bit_length(), card)
    return card.memory_seconds(table.size_bytes) + contiguous_copies_seconds(card, [gradient]) + sort + sums


def likelihood_seconds(kernel: Kernel, card: Card) -> float:
    """It picks one element of each row. Backward first clears the gradient."""
    rows = kernel.arguments["target"].numel
    picks = card.streaming_seconds(32 * rows) if "2d" in kernel.name else rows * _LOSS_ROW_SECONDS
    return float(picks + card.memory_seconds(total_bytes(kernel.outputs)))


def window_seconds(kernel: Kernel, card: Card) -> float:
    """Pooling, resampling and padding. A thread makes one output, and in backward looks at each window over it."""
    output, size = kernel.outputs[0], kernel.arguments.get("kernel_size")
    cycles, size_bytes = 2 * card.fit.jobs.unvectorised_cycles, moved_bytes(kernel)
    if "backward" in kernel.name:
        cycles += _ATOMIC_CYCLES * (0.5 if is_channels_last(output) else 1)
    elif size:
        cycles += _WINDOW_TAP_CYCLES * prod(size) ** (2 // len(size) or 1)
    else:
        cycles += _WINDOW_TAP_CYCLES * max(largest(kernel).numel / output.numel, 4)
    return card.streaming_seconds(size_bytes, output.numel * cycles)
