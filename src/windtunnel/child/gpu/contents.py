"""What is known of the values in device memory.

Most buffers hold nothing known. Small ones made from known data, such as masks, labels and lengths, keep their real
values on the host, so that what the script reads from them, and the shapes that follow, are true.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .backend import aten, on_cpu_kernel
from .memory import buffer_of

_MOST_FLOATS = 1 << 16
_MOST_INTEGERS = 1 << 21
# All buffers above this size share a budget, so that a model's many integer tensors cannot fill the host.
_ALWAYS_KEPT_BYTES = 1 << 16
_BUDGET_BYTES = 256 << 20
# Bytes are pixels or quantized weights. A larger tensor may be a mapped file, which would have to be read in.
_COUNTING, _MOST_SCANNED_BYTES = (torch.int16, torch.int32, torch.int64), 1 << 30
_set_storage = on_cpu_kernel(aten.set_.source_Storage_storage_offset)


class Values:
    """Every value of a buffer. Host memory is taken at the first use, since most new buffers are never read."""

    __slots__ = ("_owner", "_storage", "guessed", "size_bytes")

    def __init__(self, owner: "Contents", size_bytes: int) -> None:
        self._owner = owner
        self._storage: torch.UntypedStorage | None = None
        self.size_bytes = size_bytes
        self.guessed = False
        """Whether any of them stems from a guess."""
        owner.kept_bytes += size_bytes

    def __del__(self) -> None:
        self._owner.kept_bytes -= self.size_bytes

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The host's tensor that lies on these values as `tensor` lies on its buffer."""
        if self._storage is None:
            self._storage = torch.zeros(self.size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        view: torch.Tensor = _set_storage(
            torch.tensor((), dtype=tensor.dtype, device="cpu"),
            self._storage,
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
        )
        view = view.conj() if tensor.is_conj() else view
        return view._neg_view() if tensor.is_neg() else view


@dataclass(frozen=True)
class Typical:
    """One guessed value that stands for all of a buffer."""

    value: Any
    is_health_check: bool = False
    """It answers whether something is NaN or infinite, and so holds for every element of a healthy run."""


@dataclass(frozen=True)
class Bounds:
    """Of integers too many to keep, so that `labels.max() + 1` still counts the classes."""

    lowest: int
    highest: int


@dataclass(frozen=True)
class Shares:
    """Of a softmax over so many options, so that what is copied to the host sums to 1."""

    options: int
    is_logarithm: bool

    @property
    def value(self) -> float:
        return -math.log(self.options) if self.is_logarithm else 1 / self.options


class Contents:
    def __init__(self) -> None:
        self.kept_bytes = 0

    def blank(self, size_bytes: int, dtype: torch.dtype) -> Values | None:
        """Room for the values of a new buffer, if it is small enough."""
        over_budget = size_bytes > _ALWAYS_KEPT_BYTES and self.kept_bytes + size_bytes > _BUDGET_BYTES
        return None if over_budget or not is_small(size_bytes, dtype) else Values(self, size_bytes)

    def write(self, tensor: torch.Tensor, source: torch.Tensor, *, guessed: bool = False) -> None:
        """Keep a host tensor's values as those of a device tensor, where they can be kept."""
        buffer = buffer_of(tensor)
        if covers_buffer(tensor):
            buffer.content = self.blank(buffer.size_bytes, tensor.dtype)
        if isinstance(buffer.content, Values):
            buffer.content.view(tensor).copy_(source)
            buffer.content.guessed |= guessed
        elif covers_buffer(tensor) and tensor.dtype in _COUNTING and 0 < source.nbytes <= _MOST_SCANNED_BYTES:
            buffer.content = Bounds(*map(int, torch.aminmax(source))) if source.dtype in _COUNTING else None
        else:
            buffer.content = None


def is_small(size_bytes: int, dtype: torch.dtype) -> bool:
    most = _MOST_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_INTEGERS
    return size_bytes <= most * dtype.itemsize


def covers_buffer(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= buffer_of(tensor).size_bytes


def known_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's true values, on the host. None where they are unknown or stem from a guess."""
    if tensor.is_cpu:
        return tensor
    content = buffer_of(tensor).content
    return content.view(tensor) if isinstance(content, Values) and not content.guessed else None
