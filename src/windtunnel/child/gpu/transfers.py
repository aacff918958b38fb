"""Copies between the host and the device, and the pinned memory that speeds them."""

import os
import warnings
import weakref
from functools import partial
from typing import Any

import torch

from ...core.trace.causes import SyncCause
from ...core.trace.entries import Copy
from ..host import tally
from .backend import aten, implement, native, on_cpu_kernel
from .contents import Values
from .gpu import VirtualGpu
from .host_weights import LARGE_MODEL_BYTES, LEAST_HOLLOW_BYTES, is_hollow, make_hollow
from .kernels import VirtualKernel
from .memory import buffer_of
from .refusals.devices import check_ordinal

# A larger copy to the host is weights or activations. Its pages are left untouched, so they cost no memory.
_MOST_FILLED_BYTES = 32 << 20
_filled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_host_to_copy = on_cpu_kernel(aten._to_copy.default)


def install(gpu: VirtualGpu) -> None:
    implement("copy_", partial(_copy, gpu, VirtualKernel(gpu, aten.copy_.default)))
    implement("_to_copy", _to_copy)
    _install_pinning()


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "is_marked_pinned")


def _copy(gpu: VirtualGpu, within_device: VirtualKernel, target: Any, source: Any, non_blocking: bool = False) -> Any:
    with native.DisableTorchFunction():
        if not isinstance(source, torch.Tensor):
            return target.fill_(source)
        if not target.numel():  # A lazy module's parameter is empty, and refuses to tell its shape.
            return target
        if source.shape != target.shape:
            source = source.expand(target.shape)
        if not target.is_cpu and not source.is_cpu:
            if buffer_of(source).content is None:  # Most copies are casts, and this spares them the search for values.
                buffer_of(target).content = None
            return within_device(target, source)
        host, device = (target, source) if target.is_cpu else (source, target)
        context = gpu.tracker.here()
        if not _has_same_layout(host, device):  # The bytes travel in one piece, by way of a contiguous tensor.
            gpu.memory.release(gpu.memory.reserve(device.nbytes * (not device.is_contiguous()), context, "scratch"))
        gpu.trace.add(Copy(context, device is target, device.nbytes, is_pinned(host), not non_blocking))
        if device is target and is_hollow(source):
            buffer_of(target).content = None
        elif device is target:
            gpu.contents.write(target, source.detach())
        else:
            _read_into(gpu, target, source)
        if not non_blocking:
            gpu.sync(context, SyncCause.UPLOAD if device is target else "copy to the host", stream=context.stream)
        return target


def _has_same_layout(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.stride() == other.stride()


def _read_into(gpu: VirtualGpu, target: torch.Tensor, source: torch.Tensor) -> None:
    gpu.guesser.was_read(source, gpu.tracker.here())
    storage = target.untyped_storage()
    is_whole = target.nbytes == storage.nbytes()
    if is_whole and target.nbytes >= LEAST_HOLLOW_BYTES and not isinstance(buffer_of(source).content, Values):
        # Many such copies, all alive, are a model on its way to a checkpoint.
        is_one_of_many = sum(each.nbytes() for each in _filled) > LARGE_MODEL_BYTES
        if target.nbytes > _MOST_FILLED_BYTES or is_one_of_many or not gpu.guesser.typical(source):
            make_hollow(target)
            return
        _filled.add(storage)
    if target.nbytes <= _MOST_FILLED_BYTES:
        target.detach().copy_(gpu.guesser.stand_in(source))


def _to_copy(tensor: torch.Tensor, **options: Any) -> Any:
    """The composite would ask for an allocator of pinned memory, which a backend in Python cannot have."""
    device = options.get("device")
    check_ordinal(device if device is not None and device.type == "cuda" else None)
    if device is not None and device.type == "cpu" and options.pop("non_blocking", False):
        keep = {name: options.get(name) for name in ("dtype", "memory_format")}
        return torch.empty_like(tensor, device=device, pin_memory=True, **keep).copy_(tensor, non_blocking=True)
    return _host_to_copy(tensor, **options)


def _install_pinning() -> None:
    """Pinned memory is ordinary memory with a mark."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(record=True):  # That a kernel replaces another is the point.
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            library.impl(op, partial(_empty, torch.library.get_kernel(op, "CPU")), "CPU", with_keyset=True)
    implement("is_pinned", is_pinned, "CPU")
    implement("is_pinned", lambda tensor, device=None: False)
    implement("_pin_memory", lambda tensor, device=None: _mark_pinned(tensor.clone()), "CPU")
    implement("_pin_memory", _refuse_to_pin)
    # A forked loader worker may not pin, so it gets the CPU's own kernels back, and their speed.
    os.register_at_fork(after_in_child=library._destroy)


def _empty(original: Any, keys: Any, *args: Any, pin_memory: bool | None = None, **options: Any) -> torch.Tensor:
    tensor: torch.Tensor = original.call_boxed(keys, *args, **options)
    return _mark_pinned(tensor) if pin_memory else tensor


def _mark_pinned(tensor: torch.Tensor) -> torch.Tensor:
    storage: Any = tensor.untyped_storage()
    storage.is_marked_pinned = tally.pinned.hold(storage.nbytes())
    if is_hollow(tensor):
        storage.is_hollow = tally.hold_hollow(storage.nbytes(), is_pinned=True)
    return tensor


def _refuse_to_pin(tensor: torch.Tensor, device: Any = None) -> None:
    raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
