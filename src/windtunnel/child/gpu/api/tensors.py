"""The methods of tensors and storages that C++ ties to the real CUDA backend, whatever ours is called."""

import functools
from typing import Any

import torch

from ...patches import Function, provide, replace, wrap
from ..backend import native
from ..gpu import VirtualGpu
from ..memory import is_on_device, untracked_buffer
from ..refusals.devices import check_ordinal

_LEGACY_DTYPES = {
    "Byte": torch.uint8, "Char": torch.int8, "Short": torch.int16, "Int": torch.int32, "Long": torch.int64,
    "Bool": torch.bool, "Half": torch.float16, "BFloat16": torch.bfloat16, "Float": torch.float32,
    "Double": torch.float64,
}  # fmt: skip


def install(gpu: VirtualGpu) -> None:
    replace(torch.Tensor, "is_cuda", property(lambda self: self.device.type == "cuda"))
    replace(torch.Tensor, "cuda", _cuda)
    _install_legacy_types()
    _install_printing(gpu)
    _install_storages(gpu)


def _cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    target = torch.device("cuda" if device is None else device)
    if target.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return self.to(target, non_blocking=non_blocking, **options)


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return torch.empty(0, dtype=cls.dtype, device=device or "cuda").new(*args)

    def __instancecheck__(cls, instance: Any) -> bool:
        return is_on_device(instance) and instance.dtype is cls.dtype


def _install_legacy_types() -> None:
    types = {
        f"torch.cuda.{name}Tensor": _LegacyType(f"{name}Tensor", (), {"dtype": dtype, "__module__": "torch.cuda"})
        for name, dtype in _LEGACY_DTYPES.items()
    }
    provide(torch.cuda, **{each.__name__: each for each in types.values()})
    convert, set_default = torch.Tensor.type, torch.set_default_tensor_type

    def to_type(self: torch.Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        wanted = types.get(dtype, dtype)
        if isinstance(wanted, _LegacyType):
            return self.to("cuda", wanted.dtype, non_blocking)
        return convert(self) if dtype is None else convert(self, dtype, non_blocking)

    def set_default_type(t: Any) -> None:
        wanted = types.get(t, t)
        if isinstance(wanted, _LegacyType):
            torch.set_default_dtype(wanted.dtype)
        else:
            set_default(t)
        torch.set_default_device("cuda" if isinstance(wanted, _LegacyType) else None)

    replace(torch.Tensor, "type", to_type)
    replace(torch, "set_default_tensor_type", set_default_type)


def _install_printing(gpu: VirtualGpu) -> None:
    """torch would format the values with device kernels, whose masks would pass for guesses of the script's."""

    def format_stand_in(format_values: Function, tensor: torch.Tensor, indent: int) -> Any:
        if is_on_device(tensor) and native._has_storage(tensor):
            gpu.sync(gpu.tracker.here(), "print")
            tensor = gpu.guesser.stand_in(tensor)
        return format_values(tensor, indent)

    wrap(torch._tensor_str, "_tensor_str", format_stand_in)


def _install_storages(gpu: VirtualGpu) -> None:
    """torch would look for the backend's allocator, find none, and crash."""
    storage: Any = torch.UntypedStorage
    base = native.StorageBase

    def new(cls: type, *args: Any, device: Any = None, **options: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **options, **({} if device is None else {"device": device}))
        check_ordinal(torch.device(device))
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(self: Any, size_bytes: int) -> Any:
        if self.device != gpu.device:
            return base.resize_(self, size_bytes)
        if size_bytes != self.buffer.size_bytes:
            gpu.memory.resize_storage(self, size_bytes, gpu.tracker.here())
            self.buffer.content = None
        return self

    def size(self: Any) -> Any:
        return self.buffer.size_bytes if self.device == gpu.device else base.nbytes(self)

    for name, method in {"__new__": staticmethod(new), "resize_": resize, "size": size, "nbytes": size}.items():
        replace(storage, name, method)
    provide(storage, buffer=functools.cached_property(untracked_buffer))
    storage.buffer.__set_name__(storage, "buffer")
