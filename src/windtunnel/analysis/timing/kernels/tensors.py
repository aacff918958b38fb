"""What the models ask of a kernel's tensors."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod

from windtunnel.core.trace.shared import Kernel, TensorSpec

_OVERWRITE_SELF = {
    "bernoulli_", "cauchy_", "copy_", "exponential_", "fill_", "geometric_", "log_normal_", "normal_", "random_",
    "uniform_", "zero_", "_foreach_copy_", "_foreach_zero_",
}  # fmt: skip


def reads(kernel: Kernel) -> list[TensorSpec]:
    """The tensors on the device whose values it needs."""
    inputs = kernel.inputs[len(kernel.outputs) :] if kernel.name in _OVERWRITE_SELF else kernel.inputs
    return [each for each in inputs if each.on_device]


def total_bytes(tensors: Iterable[TensorSpec]) -> int:
    return sum(each.size_bytes for each in tensors)


@lru_cache(maxsize=1 << 16)  # It is the same on each card, and an optimizer's kernel has thousands of tensors.
def moved_bytes(kernel: Kernel) -> int:
    return total_bytes(reads(kernel)) + total_bytes(kernel.outputs)


def largest(kernel: Kernel) -> TensorSpec:
    return max(reads(kernel) or kernel.outputs, key=lambda each: each.numel)


def inner_dimension(tensor: TensorSpec) -> int | None:
    """The one along which neighbours lie closest in memory."""
    steps = [
        (step, dim) for dim, (n, step) in enumerate(zip(tensor.shape, tensor.stride, strict=True)) if n > 1 and step
    ]
    return min(steps)[1] if steps else None


def is_dense(tensor: TensorSpec) -> bool:
    """Whether it fills one stretch of memory, in any order of dimensions."""
    expected = 1
    for step, n in sorted(zip(tensor.stride, tensor.shape, strict=True)):
        if n > 1 and step != expected:
            return False
        expected *= n
    return True


def is_contiguous(tensor: TensorSpec) -> bool:
    steps = [step for step, n in zip(tensor.stride, tensor.shape, strict=True) if n > 1]
    return is_dense(tensor) and steps == sorted(steps, reverse=True)


def is_channels_last(tensor: TensorSpec) -> bool:
    """Whether channels come last. A tensor with one pixel, such as a 1 by 1 filter, does not count."""
    return len(tensor.shape) >= 4 and prod(tensor.shape[2:]) > 1 and inner_dimension(tensor) == 1


def contiguous(shape: list[int], dtype: str, item_bytes: int) -> TensorSpec:
    stride = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        stride[dim] = stride[dim + 1] * shape[dim + 1]
    return TensorSpec(shape, stride, dtype, item_bytes)
