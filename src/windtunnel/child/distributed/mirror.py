"""The values that collectives return, where every other rank holds what this one holds."""

from typing import Any

import torch
from torch.distributed import ReduceOp

from ..gpu.contents import Typical, Values, covers_buffer
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import is_hollow
from ..gpu.memory import buffer_of

# A larger tensor on the host is weights or gradients, whose values nobody reads and whose pages we leave untouched.
_MOST_HOST_BYTES = 32 << 20


class Mirror:
    def __init__(self, gpu: VirtualGpu, size: int, rank: int) -> None:
        self._gpu, self._size, self._rank = gpu, size, rank

    def reduce(self, tensor: torch.Tensor, op: Any) -> None:
        if (values := _values(tensor)) is not None:
            values.copy_(self._reduced(values, op))
        elif not tensor.is_cpu and isinstance(content := buffer_of(tensor).content, Typical):
            value = self._reduced(torch.tensor(content.value, device="cpu").to(tensor.dtype), op).item()
            buffer_of(tensor).content = Typical(value, content.is_health_check) if covers_buffer(tensor) else None

    def repeat(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Fill `target` with as many copies of `source` as it holds."""
        values = _values(source)
        if values is not None and values.numel() and target.numel() % values.numel() == 0:
            copies = values.reshape(1, -1).expand(target.numel() // values.numel(), -1)
            self._write(target, copies, source)
        else:
            self._inherit(target, source)

    def take(self, target: torch.Tensor, source: torch.Tensor, start: int | None = None) -> None:
        """Fill `target` with copies of the part of `source` that is meant for this rank."""
        values, count = _values(source), target.numel() if start is None else target.numel() // self._size
        first = self._rank * count if start is None else start
        if values is None or not count or target.numel() % count or first + count > values.numel():
            self._inherit(target, source)
        else:
            part = values.reshape(-1)[first : first + count]
            self._write(target, part.expand(target.numel() // count, -1), source)

    def forget(self, target: torch.Tensor) -> None:
        """It comes from a rank that does other work, so nothing is known of it."""
        if not target.is_cpu:
            buffer_of(target).content = None

    def _reduced(self, values: torch.Tensor, op: Any) -> torch.Tensor:
        if values.dtype is torch.bool:
            return values
        if op == ReduceOp.SUM:
            return values * self._size
        if op == ReduceOp.PRODUCT:
            return values**self._size
        return values * (self._size % 2) if op == ReduceOp.BXOR else values

    def _write(self, target: torch.Tensor, values: torch.Tensor, source: torch.Tensor) -> None:
        if target.nbytes > _MOST_HOST_BYTES:
            self.forget(target)
        elif target.is_cpu:
            target.detach().copy_(values.reshape(target.shape).clone())
        else:
            guessed = not source.is_cpu and buffer_of(source).content.guessed
            self._gpu.contents.write(target, values.reshape(target.shape).clone(), guessed=guessed)

    def _inherit(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if not target.is_cpu and not source.is_cpu and target.numel():
            content = buffer_of(source).content
            buffer_of(target).content = content if isinstance(content, Typical) and covers_buffer(target) else None


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    """On the host, and writable. They may stem from a guess."""
    if tensor.is_sparse:
        return None
    if tensor.is_cpu:
        return None if tensor.nbytes > _MOST_HOST_BYTES or is_hollow(tensor) else tensor.detach()
    content = buffer_of(tensor).content
    return content.view(tensor) if isinstance(content, Values) else None
