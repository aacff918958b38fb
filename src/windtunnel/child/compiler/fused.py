"""A kernel that Inductor would have had Triton build. Launching it records what it reads and writes."""

from functools import cache
from math import ceil
from typing import Any, NamedTuple

import torch

from ...core.trace.entries import Launch
from ...core.trace.shared import Kernel, TensorSpec
from ..gpu.backend import native
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of, is_on_device
from .flex import flex_flops


class Operand(NamedTuple):
    """An argument, and the shares of its elements that the kernel touches."""

    name: str
    read: float
    written: float


class FusedKernel:
    def __init__(self, gpu: VirtualGpu, family: str, operators: list[str], operands: list[Operand]) -> None:
        self._gpu = gpu
        self._family = family
        self._operators = operators
        self._operands = operands
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def run(self, *args: Any, **_: Any) -> None:
        """The wrapper passes the tensors first, and then the sizes of the loops."""
        tensors = [(each, use) for each, use in zip(args, self._operands, strict=False) if is_on_device(each)]
        key = tuple((each.shape, each.stride()) for each, _ in tensors)
        if key not in self._kernels:
            self._kernels[key] = self._describe(tensors)
        for tensor, use in tensors:
            if use.written:
                buffer_of(tensor).content = None
        self._gpu.launches += 1
        self._gpu.trace.add(Launch(self._gpu.tracker.here(), self._kernels[key]))

    def _describe(self, tensors: list[tuple[torch.Tensor, Operand]]) -> Kernel:
        return Kernel(
            operator=f"inductor::fused_{self._family}",
            arguments={
                "inputs": [_touched(each, use.read) for each, use in tensors if use.read],
                "operators": self._operators,
            },
            outputs=[_touched(each, use.written) for each, use in tensors if use.written],
            flops=flex_flops({use.name: each for each, use in tensors}) if self._family == "attention" else 0,
            switches={"deterministic": native._get_deterministic_algorithms()},
            kind="fused",
        )


def _touched(tensor: torch.Tensor, share: float) -> TensorSpec:
    """A part of a tensor is given as a flat one."""
    if share < 1:
        return _spec((ceil(tensor.numel() * share),), (1,), tensor.dtype)
    return _spec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@cache
def _spec(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(list(shape), list(stride), str(dtype).removeprefix("torch."), dtype.itemsize)
