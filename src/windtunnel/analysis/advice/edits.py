"""Kernels as they would be after a change, for the time model to price."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from windtunnel.analysis.advice.job import Edit
from windtunnel.analysis.timing.kernels.tensors import contiguous
from windtunnel.core.trace.entries import Entry, Launch
from windtunnel.core.trace.shared import Kernel, TensorSpec

HALVES = ("float16", "bfloat16")
_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1}


def swapping(kernels: Mapping[Launch, Iterable[Kernel]]) -> Edit:
    """The edit that puts these kernels, or none, in the place of each launch."""
    launches = {old: [Launch(old.context, kernel) for kernel in new] for old, new in kernels.items()}
    return lambda entry: launches.get(entry, [entry]) if type(entry) is Launch else [entry]


def dropping(is_dropped: Callable[[Entry], bool]) -> Edit:
    return lambda entry: [] if is_dropped(entry) else [entry]


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> TensorSpec:
    """A tensor without gaps. `order` lists the dimensions from the outermost in, by default their own order."""
    order = list(order or range(len(shape)))
    stored = contiguous([shape[axis] for axis in order], dtype, _ITEM_BYTES[dtype])
    return replace(stored, shape=list(shape), stride=[stored.stride[order.index(axis)] for axis in range(len(shape))])


def with_tensors(kernel: Kernel, change: Callable[[TensorSpec], TensorSpec]) -> Kernel:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(each) for each in value]
        return change(value) if isinstance(value, TensorSpec) else value

    arguments = {name: changed(value) for name, value in kernel.arguments.items()}
    return replace(kernel, arguments=arguments, outputs=changed(kernel.outputs))


def as_dtype(tensor: TensorSpec, dtype: str) -> TensorSpec:
    return replace(tensor, dtype=dtype, item_bytes=_ITEM_BYTES[dtype])


def retyped(kernel: Kernel, old: Sequence[str], new: str) -> Kernel:
    return with_tensors(kernel, lambda tensor: as_dtype(tensor, new) if tensor.dtype in old else tensor)


def cast(tensor: TensorSpec, dtype: str) -> Kernel:
    source = dense([tensor.numel], tensor.dtype)
    target = as_dtype(source, dtype)
    return Kernel("aten::copy_", {"self": target, "src": source, "non_blocking": False}, [target])


def channels_last(tensor: TensorSpec) -> TensorSpec:
    rank = len(tensor.shape)
    if rank not in (4, 5) or tensor.dtype not in _ITEM_BYTES or 0 in tensor.stride:
        return tensor
    return dense(tensor.shape, tensor.dtype, [0, *range(2, rank), 1])


def padded(kernel: Kernel, sizes: Mapping[int, int]) -> Kernel:
    """The kernel with each dimension of one of these sizes grown to its new size."""

    def grown(tensor: TensorSpec) -> TensorSpec:
        if sizes.keys().isdisjoint(tensor.shape) or tensor.dtype not in _ITEM_BYTES:
            return tensor
        order = sorted(range(len(tensor.shape)), key=lambda axis: tensor.stride[axis])[::-1]
        return dense([sizes.get(size, size) for size in tensor.shape], tensor.dtype, order)

    return with_tensors(kernel, grown)


def fused_attention(query: TensorSpec, key: TensorSpec, backend: str, *, is_backward: bool) -> Kernel:
    """One call of a fused backend, without a mask, on tensors of batch, heads, length and head size."""
    inputs = {"query": query, "key": key, "value": key}
    options = {"attn_bias": None, "dropout_p": 0.0, "is_causal": False, "scale": None}
    product_flops = 2 * query.numel * key.shape[2]
    operator = f"aten::_scaled_dot_product_{backend}_attention"
    if is_backward:  # It computes the scores again, and four gradients.
        arguments = {"grad_out": query, **inputs, "out": query, **options}
        return Kernel(f"{operator}_backward", arguments, [query, key, key], 5 * product_flops, backend)
    return Kernel(operator, inputs | options, [query], 2 * product_flops, backend)
