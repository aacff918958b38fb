"""bitsandbytes (tried on 0.45 and 0.50). Its own Python runs as on CUDA, and so allocates what it really would.

Only its native library is replaced, by one whose functions record a launch.
"""

import ctypes
import re
import sys
from functools import partial
from typing import Any

import torch

from ...core.trace.notes import PagedState, Simplification
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import empty_unmaterialized
from ..gpu.memory import is_on_device
from ..imports import when_imported, wrap_on_import
from ..patches import Function, replace
from .custom_kernels import launch

# Which of a function's tensors it writes, counted among those that it is given. Others write their last.
_WRITTEN = {
    r"cquantize_blockwise|cint8_vector_quant": slice(-2, None),
    r"cdequant_mm": slice(3, 4),
    r".*32bit_grad": slice(1, 4),
    r".*8bit_blockwise_grad": slice(0, 4),
}
_LAUNCH_NOTHING = re.compile(r"get_|has_|cprefetch|cfill")


def install(gpu: VirtualGpu) -> None:
    when_imported("bitsandbytes.cextension", lambda module: replace(module, "lib", _NativeLibrary(gpu)))
    # Told of no card, it loads its CPU library, where the CUDA one would fail with a page of advice.
    wrap_on_import("bitsandbytes.cuda_specs", "get_cuda_specs", lambda original: None)
    wrap_on_import("bitsandbytes.functional", "get_paged", partial(_get_paged, gpu))
    wrap_on_import("bitsandbytes.functional", "quantize_4bit", partial(_quantize, gpu))


def _quantize(gpu: VirtualGpu, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Each layer's offset is read for every `state_dict`, and steers nothing. So it is no guess worth a warning."""
    packed, state = original(*args, **kwargs)
    if is_on_device(state.offset):
        gpu.contents.write(state.offset, torch.zeros((), device="cpu"))
    return packed, state


def _get_paged(gpu: VirtualGpu, original: Function, *shape: int, dtype: Any = torch.float32, device: Any = None) -> Any:
    """Managed memory: torch sees a host tensor, and the driver moves it to the card while there is room."""
    tensor: Any = empty_unmaterialized(shape, dtype)
    tensor.is_paged, tensor.page_deviceid = True, 0
    gpu.trace.add(PagedState(tensor.nbytes, gpu.tracker.stack()))
    return tensor


class _NativeLibrary:
    compiled_with_cuda = True

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def __getattr__(self, name: str) -> "_NativeFunction":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _NativeFunction(self._gpu, name))  # type: ignore[no-any-return]

    __getitem__ = __getattr__


class _NativeFunction:
    def __init__(self, gpu: VirtualGpu, name: str) -> None:
        self._gpu, self._name = gpu, name
        self._written = next((part for start, part in _WRITTEN.items() if re.match(start, name)), slice(-1, None))

    def __call__(self, *args: Any) -> int:
        tensors = [] if _LAUNCH_NOTHING.match(self._name) else _behind_pointers(args, sys._getframe(1).f_locals)
        if not tensors:
            return 0
        if "gemm" in self._name:
            self._multiply(tensors)
        else:
            written = [tensor for _, tensor in tensors[self._written]]
            read = {name: each for name, each in tensors if "grad" in self._name or not _is_among(each, written)}
            launch(self._gpu, f"bitsandbytes::{self._name[1:]}", read, written)
        return 0

    def _multiply(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        (_, first), (_, second) = tensors[:2]
        output = dict(tensors).get("out", tensors[-1][1])
        flops = 2 * output.numel() * first.shape[-1]
        if self._name.startswith("cigemmlt"):  # cuBLASLt's int8 product, with the weight first.
            operands = {"self": second.view(-1, second.shape[-1]), "mat2": first.t()}
            launch(self._gpu, "aten::_int_mm", operands, [output.view(-1, output.shape[-1])], flops=flops)
        else:
            read = {name: each for name, each in tensors if each is not output}
            launch(self._gpu, f"bitsandbytes::{self._name[1:]}", read, [output], flops=flops)
        if first.dtype is torch.int8:
            self._gpu.note(Simplification("int8-no-outliers"))


def _behind_pointers(args: tuple[Any, ...], variables: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """The caller holds each tensor whose address it passes."""
    held = {each.data_ptr(): (name, each) for name, each in variables.items() if isinstance(each, torch.Tensor)}
    addresses = (each.value if isinstance(each, ctypes.c_void_p) else each for each in args)
    return [held[each] for each in addresses if isinstance(each, int) and each and each in held]


def _is_among(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any(tensor is each for each in others)
