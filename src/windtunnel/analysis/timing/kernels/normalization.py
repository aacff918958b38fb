"""Softmax and the norms. Each passes over its rows several times, and finds them in cache only if they are short."""

from math import prod

from windtunnel.analysis.timing.card import Card, overlapped
from windtunnel.analysis.timing.kernels.elementwise import contiguous_copies_seconds
from windtunnel.analysis.timing.kernels.reduction import REDUCTION_CYCLES
from windtunnel.analysis.timing.kernels.tensors import is_channels_last, largest, moved_bytes, reads
from windtunnel.core.trace.shared import Kernel, TensorSpec

# Up to here a warp keeps the whole row in its registers (`PersistentSoftmax.cuh`).
_LONGEST_WARP_ROW = 1024


def softmax_seconds(kernel: Kernel, card: Card) -> float:
    fit, rows = card.fit.streaming, kernel.outputs[0]
    length = rows.shape[kernel.arguments["dim"]] if rows.shape else 1
    is_backward = "backward" in kernel.name
    size_bytes, cycles = float(moved_bytes(kernel)), rows.numel * fit.softmax_cycles
    if length > _LONGEST_WARP_ROW:
        misses = card.miss_share(length * rows.item_bytes * fit.softmax_rows_per_sm * card.sm_count)
        size_bytes += largest(kernel).size_bytes * misses * (1 if is_backward else 2)
        cycles += rows.numel / length * fit.softmax_row_cycles * (0.5 if is_backward else 1)
    seconds = contiguous_copies_seconds(card, reads(kernel)) + card.streaming_seconds(size_bytes, cycles)
    if kernel.name == "_softmax_backward_data":  # It first multiplies the gradient by the output.
        seconds += card.memory_seconds(3 * largest(kernel).size_bytes)
    return seconds


def layer_norm_seconds(kernel: Kernel, card: Card) -> float:
    fit, arguments = card.fit.streaming, kernel.arguments
    rows = arguments["input"]
    length = prod(arguments["normalized_shape"])
    inputs = [each for each in (rows, arguments.get("grad_out")) if each]
    misses = card.miss_share(length * rows.item_bytes * len(inputs) * fit.norm_rows_per_sm * card.sm_count)
    cycles = rows.numel * (fit.norm_cycles + fit.norm_row_cycles / length)
    seconds = card.streaming_seconds(rows.size_bytes * (1 + len(inputs) * (1 + misses)), cycles)
    if any(arguments.get("output_mask", [])[1:]):  # A second kernel sums the gradients of the scale and the shift.
        seconds += card.streaming_seconds(2 * rows.size_bytes, 2 * rows.numel * REDUCTION_CYCLES)
    return seconds + contiguous_copies_seconds(card, inputs)


def batch_norm_seconds(kernel: Kernel, card: Card) -> float:
    arguments = kernel.arguments
    if "backward" not in kernel.name and not arguments.get("training", False):
        return card.streaming_seconds(moved_bytes(kernel), largest(kernel).numel * REDUCTION_CYCLES)
    batch = largest(kernel)
    seconds = _two_stage_seconds(kernel, batch, REDUCTION_CYCLES, card)
    if len(batch.shape) < 3 or is_channels_last(batch):
        return seconds
    # A block of threads takes a whole channel, so a layer with few channels leaves most SMs idle.
    passes, idleness = 5 if "backward" in kernel.name else 3, max(card.sm_count / batch.shape[1], 1)
    cycles = batch.numel * passes * card.fit.jobs.batch_norm_nchw_cycles * idleness
    return overlapped(seconds, cycles / card.cycles_per_second)


def group_norm_seconds(kernel: Kernel, card: Card) -> float:
    """Its second stage is an elementwise kernel that broadcasts the statistics."""
    return _two_stage_seconds(kernel, largest(kernel), card.fit.jobs.unvectorised_cycles, card)


def _two_stage_seconds(kernel: Kernel, batch: TensorSpec, apply_cycles: float, card: Card) -> float:
    """One pass gathers the statistics and another applies them. Backward reads the gradient too in each."""
    tensors = 2 if "backward" in kernel.name else 1
    gather = card.streaming_seconds(tensors * batch.size_bytes, tensors * batch.numel * REDUCTION_CYCLES)
    return gather + card.streaming_seconds((tensors + 1) * batch.size_bytes, batch.numel * apply_cycles)
