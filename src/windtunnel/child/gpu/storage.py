"""Making, resizing and re-pointing device tensors: the operators that deal in memory and launch nothing."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from .backend import AUTOGRAD_KEY, KEY, aten, implement, native, on_cpu_kernel, overload
from .gpu import VirtualGpu
from .memory import buffer_of, extent, set_storage
from .refusals.devices import check_ordinal

_SIZES_AND_STRIDES_ONLY = (
    "view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold", "is_set_to",
    "set_.source_Storage", "set_.source_Tensor",
)  # fmt: skip


def install(gpu: VirtualGpu) -> None:
    for name in _SIZES_AND_STRIDES_ONLY:
        implement(name, on_cpu_kernel(overload(name)))
    implement("empty.memory_format", partial(empty, gpu))
    implement("empty_strided", partial(empty_strided, gpu))
    implement("resize_", partial(_resize, gpu))
    implement("set_", partial(_set_to_nothing, gpu))
    implement("set_.source_Storage_storage_offset", partial(_set_to_storage, gpu))
    implement("record_stream", lambda tensor, stream: gpu.memory.record_stream(buffer_of(tensor), stream.stream_id))
    implement("_efficientzerotensor", lambda size, **options: torch.zeros((), **options).expand(size))
    # `Module.cuda()` assigns `parameter.data`, which keeps tied weights, subclasses and an earlier optimizer's
    # references. C++ allows that between the CPU and CUDA, and would not between the CPU and our backend.
    implement("_has_compatible_shallow_copy_type", _may_share_data, KEY, AUTOGRAD_KEY)


def empty(gpu: VirtualGpu, size: Sequence[int], memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(gpu, size, _strides(tuple(size), memory_format), **options)


def empty_strided(
    gpu: VirtualGpu, size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **options: Any
) -> torch.Tensor:
    check_ordinal(device)
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    dtype = dtype or torch.get_default_dtype()
    size_bytes = extent(size, stride) * dtype.itemsize
    tensor = gpu.memory.new_tensor(size, stride, dtype, size_bytes, gpu.tracker.here())
    with native.DisableTorchFunction():
        buffer_of(tensor).content = gpu.contents.blank(size_bytes, dtype)
    return tensor


def resize(gpu: VirtualGpu, tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    return _set_to_storage(gpu, tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, stride)


@lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...], memory_format: Any) -> tuple[int, ...]:
    return aten.empty.memory_format(shape, device="meta", memory_format=memory_format).stride()  # type: ignore[no-any-return]


def _resize(gpu: VirtualGpu, tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    return resize(gpu, tensor, size, _strides(tuple(size), memory_format))


def _set_to_nothing(gpu: VirtualGpu, tensor: torch.Tensor) -> torch.Tensor:
    return _set_to_storage(gpu, tensor, gpu.memory.new_storage(0, gpu.tracker.here()), 0, [0])


def _set_to_storage(
    gpu: VirtualGpu, tensor: torch.Tensor, source: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    storage = getattr(source, "_untyped_storage", source)
    stride = stride or _strides(tuple(size), None)
    needed = extent(size, stride) and (offset + extent(size, stride)) * tensor.itemsize
    if storage.device == gpu.device and needed > storage.buffer.size_bytes:
        was_empty, context = not storage.buffer.size_bytes, gpu.tracker.here()
        if not gpu.memory.resize_storage(storage, needed, context):
            gpu.memory.resize_storage(storage, 0, context)
            storage = gpu.memory.new_storage(needed, context)
        storage.buffer.content = gpu.contents.blank(needed, tensor.dtype) if was_empty else None
    set_storage(tensor, storage, offset, size, stride)
    return tensor


def _may_share_data(one: torch.Tensor, other: torch.Tensor) -> bool:
    with native.DisableTorchFunction():
        keys = [native._dispatch_keys(each) for each in (one, other)]
        return (
            one.layout == other.layout
            and not any(each.has(native.DispatchKey.Meta) or each.has(native.DispatchKey.Python) for each in keys)
        ) or keys[0] == keys[1]
