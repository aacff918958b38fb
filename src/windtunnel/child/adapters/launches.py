"""Records a kernel that a library launches past torch's dispatcher, on tensors that torch has already allocated."""

import functools
from typing import Any, Literal

import torch

from ...core.trace.entries import Launch
from ...core.trace.shared import Kernel, TensorSpec
from ..gpu.backend import native
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of, is_on_device


def launch(
    gpu: VirtualGpu,
    operator: str,
    arguments: dict[str, Any],
    written: list[torch.Tensor],
    *,
    flops: int = 0,
    kind: Literal["plain", "opaque"] = "plain",
    backend: str | None = None,
) -> None:
    """`arguments` are the tensors that it reads, and plain values."""
    with native.DisableTorchFunction():
        plain = ((name, _spec_of(each) if isinstance(each, torch.Tensor) else each) for name, each in arguments.items())
        kernel = _kernel(operator, tuple(plain), tuple(map(_spec_of, written)), flops, kind, backend)
        gpu.launches += 1
        gpu.trace.add(Launch(gpu.tracker.here(), kernel))
        for tensor in written:
            if is_on_device(tensor):
                buffer_of(tensor).content = None


def _spec_of(tensor: torch.Tensor) -> TensorSpec:
    return _spec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@functools.cache
def _spec(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(list(shape), list(stride), str(dtype).removeprefix("torch."), dtype.itemsize)


@functools.cache
def _kernel(operator: str, arguments: Any, outputs: Any, flops: int, kind: Any, backend: str | None) -> Kernel:
    return Kernel(operator, dict(arguments), list(outputs), flops, backend, kind=kind)
