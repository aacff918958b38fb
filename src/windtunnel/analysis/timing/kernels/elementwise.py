"""Elementwise kernels and copies, after `CUDALoops.cuh` in PyTorch.

Operands of one layout and dtype are loaded as vectors, at the speed of memory. Any other kernel works out an address or
a conversion for each element, which takes longer than the load on a card with fast memory.
"""

from collections.abc import Iterable

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.tensors import (
    contiguous,
    inner_dimension,
    is_contiguous,
    is_dense,
    reads,
    total_bytes,
)
from windtunnel.core.trace.shared import Kernel, TensorSpec

_SECTOR_BYTES, _BURST_BYTES = 32, 64
"""The least that L2, and that the memory behind it, hands over."""
_VECTORISED_CYCLES = 0.1
# Each element's share of a round of Philox, or of a special function that takes some thirty instructions.
_COSTLY_CYCLES = 0.35
_COSTLY = {
    "native_dropout", "bernoulli", "normal", "uniform", "random", "exponential", "gelu", "gelu_backward", "erf",
    "erfinv", "mish", "mish_backward", "softplus", "softplus_backward", "sin", "cos", "lgamma", "digamma",
}  # fmt: skip


def elementwise_seconds(kernel: Kernel, card: Card) -> float:
    inputs, output = reads(kernel), kernel.outputs[0]
    dtypes = {each.dtype for each in (*inputs, output)}
    # A mask among the operands, or as the result, is part of the kernel's signature and no conversion.
    converts = len(dtypes if kernel.name == "copy_" else dtypes - {"bool"}) > 1
    cycles = _COSTLY_CYCLES if kernel.name.removesuffix("_") in _COSTLY else _VECTORISED_CYCLES
    return _seconds(card, inputs, kernel.outputs, converts=converts, cycles=cycles)


def copy_seconds(card: Card, source: TensorSpec, target: TensorSpec) -> float:
    return _seconds(card, [source], [target], converts=source.dtype != target.dtype, cycles=_VECTORISED_CYCLES)


def contiguous_copies_seconds(card: Card, tensors: Iterable[TensorSpec]) -> float:
    """What a kernel spends on bringing these into the plain layout."""
    strided = (each for each in tensors if not is_contiguous(each))
    return sum(copy_seconds(card, each, contiguous(each.shape, each.dtype, each.item_bytes)) for each in strided)


def concatenation_seconds(kernel: Kernel, card: Card) -> float:
    """It works out an address for each element, though it loads contiguous parts as vectors."""
    output, cycles = kernel.outputs[0], card.fit.jobs.unvectorised_cycles
    count = sum(each.numel / (2 if is_dense(each) else 1) for each in reads(kernel))
    return card.streaming_seconds(2 * output.size_bytes, count * cycles)


def fits_elementwise(kernel: Kernel) -> bool:
    """Whether every input broadcasts to the output."""
    shape = kernel.outputs[0].shape
    return all(
        len(each.shape) <= len(shape) and all(n in (1, m) for n, m in zip(each.shape[::-1], shape[::-1], strict=False))
        for each in reads(kernel)
    )


def _seconds(
    card: Card, inputs: list[TensorSpec], outputs: list[TensorSpec], *, converts: bool, cycles: float
) -> float:
    output, jobs = outputs[0], card.fit.jobs
    size_bytes = float(total_bytes(inputs) + total_bytes(outputs))
    is_strided = not is_dense(output) or not all(_has_layout_of(each, output) for each in inputs)
    if is_strided or converts:
        cycles += jobs.unvectorised_cycles * (1.5 if is_strided and converts else 1)
    for each in inputs:
        if gap_bytes := _gap_bytes(each, output):
            cycles += jobs.transposed_cycles * min(gap_bytes / _SECTOR_BYTES, 1)
            size_bytes += output.numel * gap_bytes * card.miss_share(_reuse_distance(each, output) * gap_bytes)
    return card.streaming_seconds(size_bytes, cycles * output.numel)


def _has_layout_of(tensor: TensorSpec, output: TensorSpec) -> bool:
    pairs = zip(tensor.stride[::-1], output.stride[::-1], output.shape[::-1], strict=False)
    return tensor.numel == output.numel and all(step == wanted for step, wanted, n in pairs if n > 1)


def _gap_bytes(tensor: TensorSpec, output: TensorSpec) -> int:
    """What is fetched for each element, where neighbouring threads do not read neighbouring ones. Else zero."""
    inner = inner_dimension(output)
    dim = -1 if inner is None else inner - len(output.shape) + len(tensor.shape)
    if dim < 0 or tensor.shape[dim] == 1 or tensor.stride[dim] <= 1:
        return 0
    return min(tensor.stride[dim] * tensor.item_bytes, _BURST_BYTES)


def _reuse_distance(tensor: TensorSpec, output: TensorSpec) -> int:
    """The elements that are written before the rest of a fetched sector is wanted."""
    return output.stride[(inner_dimension(tensor) or 0) - len(tensor.shape)]
