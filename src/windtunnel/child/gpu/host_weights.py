"""Spares the host the time and memory of a large model that is about to move to the device, or has come from it.

Memory that is never written is never really taken. So large weights are left *hollow*: zeros that cost nothing. Once
there are such, the CPU's kernels that would fill them, copy them or cast them are skipped.
"""

import ctypes
import functools
import mmap
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from ...core.trace.notes import Simplification
from ..host import tally
from ..patches import wrap
from .backend import native, overload
from .gpu import VirtualGpu

LARGE_MODEL_BYTES = 64 << 20
"""A model or checkpoint up to this size is built, read and written for real."""
LEAST_HOLLOW_BYTES = 1 << 20
_LEAST_FENCED_BYTES = 32 << 20
_FOLLOW_UPS = ("erfinv_", "clamp_", "mul_.Tensor", "add_.Tensor", "sub_.Tensor", "div_.Tensor", "lerp_.Scalar")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# Elsewhere MADV_DONTNEED keeps a page's bits, so fresh pages are mapped over the old.
_ADVICE_ZEROES, _MAP_FIXED = sys.platform == "linux", 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_madvise = _libc.madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

Kernel = Callable[..., Any]


def is_hollow(value: Any) -> bool:
    """Of a tensor or a storage."""
    return hasattr(value if isinstance(value, torch.UntypedStorage) else _host_storage(value), "is_hollow")


def make_hollow(tensor: torch.Tensor) -> torch.Tensor:
    """Hand its pages back, in case the heap has reused old ones: they would hold arbitrary bits, NaN among them."""
    _skip_copies()
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "is_hollow"):
        storage.is_hollow = tally.hold_hollow(storage.nbytes(), is_pinned=hasattr(storage, "is_marked_pinned"))
    _zero_lazily(storage.data_ptr(), storage.nbytes())
    return tensor


def new_hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return make_hollow(torch.empty(shape, dtype=dtype, device="cpu"))


class HostWeights:
    """Leaves out the initialisers, once the modules' parameters have proved large."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self._weight_bytes = 0
        self._is_skipping = False

    def install(self) -> None:
        torch.nn.modules.module.register_module_parameter_registration_hook(self._mark)
        # These redraw until every value lies within bounds, or factorise, and so would read what was skipped.
        for name in ("_no_grad_trunc_normal_", "orthogonal_"):
            wrap(torch.nn.init, name, self._initialise)

    def _mark(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        """On the storage, since libraries initialise `weight.data` as well as `weight`."""
        storage = _host_storage(parameter)
        if storage is None or hasattr(storage, "holds_weights"):
            return
        storage.holds_weights = True
        self._weight_bytes += storage.nbytes()
        if self._weight_bytes > LARGE_MODEL_BYTES and not self._is_skipping:
            self._is_skipping = True
            _replace_on_cpu(("zero_", "fill_.Scalar"), self._initialise)
            _replace_on_cpu(("normal_", "uniform_"), self._draw)
        # As `Parameter(0.02 * randn(...))`: already filled, and held by nothing but the parameter and `storage`.
        is_unshared = storage.resizable() and native._storage_Use_Count(storage._cdata) <= 2
        if self._is_skipping and is_unshared and parameter.requires_grad and _is_whole_and_large(parameter):
            self._skip(parameter)

    def _initialise(self, original: Kernel, /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        storage = _host_storage(tensor) if self._is_skipping else None
        if hasattr(storage, "holds_weights") and _is_whole_and_large(tensor):
            return self._skip(tensor)
        if hasattr(storage, "holds_weights") and is_hollow(tensor):  # One expert of many, or a third of a fused layer.
            return tensor
        if is_hollow(tensor):
            del _host_storage(tensor).is_hollow
        return original(tensor, *args, **kwargs)

    def _draw(self, original: Kernel, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`Parameter(randn(...))` draws before the tensor is known to be a weight."""
        if _is_whole_and_large(tensor) and _is_building_a_module():
            return self._skip(tensor)
        return self._initialise(original, tensor, *args, **kwargs)

    def _skip(self, tensor: torch.Tensor) -> torch.Tensor:
        self._gpu.note(Simplification("host-weights-skipped"))
        return make_hollow(tensor)


def _host_storage(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    with native.DisableTorchFunction():
        is_plain = tensor.is_cpu and not native._dispatch_keys(tensor).has(native.DispatchKey.Python)
        return tensor.untyped_storage() if is_plain and native._has_storage(tensor) else None


def _is_whole_and_large(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= LEAST_HOLLOW_BYTES and tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_building_a_module() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "__init__":
        frame = frame.f_back
    names = frame.f_code.co_varnames if frame else ()
    return bool(frame and names) and isinstance(frame.f_locals.get(names[0]), torch.nn.Module)  # type: ignore[union-attr]


def _zero_lazily(start: int, size: int) -> None:
    head = min(-start % mmap.PAGESIZE, size)
    tail = (size - head) % mmap.PAGESIZE
    ctypes.memset(start, 0, head)
    ctypes.memset(start + size - tail, 0, tail)
    if not _ADVICE_ZEROES:
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANON
        _libc.mmap(start + head, size - head - tail, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        return
    _madvise(start + head, size - head - tail, mmap.MADV_DONTNEED)
    if size >= _LEAST_FENCED_BYTES and sys.platform == "linux":
        # Linux merges like neighbours into one mapping, and refuses to fork a mapping that is larger than its memory.
        _madvise(start + head, size - head - tail, mmap.MADV_DONTDUMP)


def _replace_on_cpu(names: Sequence[str], around: Kernel) -> None:
    """In the dispatcher, which `clone`, `to`, `deepcopy` and `load_state_dict` all go through."""

    def kernel(original: Any, takes_pair: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with native.DisableTorchFunction():
            if takes_pair and type(args[1]) in _NUMBERS:  # A tensor that wraps a number reaches Python as the number.
                args = args[0], torch.scalar_tensor(args[1], dtype=_NUMBERS[type(args[1])], device="cpu"), *args[2:]
            return around(functools.partial(original.call_boxed, keys), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(record=True):  # That a kernel replaces another is the point.
        for name in names:
            original, takes_pair = torch.library.get_kernel(overload(name), "CPU"), name.endswith((".Tensor", "copy_"))
            library.impl(overload(name), functools.partial(kernel, original, takes_pair), "CPU", with_keyset=True)
    # This also keeps the library alive. A loader's worker gets the CPU's own kernels back, and their speed.
    os.register_at_fork(after_in_child=library._destroy)


@functools.cache
def _skip_copies() -> None:
    _replace_on_cpu(("copy_",), _copy)
    _replace_on_cpu(("cat",), _concatenate)
    _replace_on_cpu(_FOLLOW_UPS, _skip_if_hollow)


def _copy(original: Kernel, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    if target.nbytes >= LEAST_HOLLOW_BYTES and is_hollow(source):
        source.expand(target.shape)  # Raises if the shapes do not match.
        if _is_whole_and_large(target):
            return make_hollow(target)
        if is_hollow(target) or hasattr(target.untyped_storage(), "holds_weights"):
            return target
    elif is_hollow(target) and not hasattr(target.untyped_storage(), "holds_weights"):
        del target.untyped_storage().is_hollow
    return original(target, source, *args, **kwargs)


def _concatenate(original: Kernel, tensors: list[torch.Tensor], dim: int = 0) -> Any:
    if sum(each.nbytes for each in tensors) < LEAST_HOLLOW_BYTES or not all(map(is_hollow, tensors)):
        return original(tensors, dim)
    result = torch.cat([torch.empty_like(each, device="meta") for each in tensors], dim)
    return new_hollow(result.shape, result.dtype)


def _skip_if_hollow(original: Kernel, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tensor if is_hollow(tensor) else original(tensor, *args, **kwargs)
