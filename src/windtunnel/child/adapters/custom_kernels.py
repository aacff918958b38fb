"""Kernels that are not ATen's: Triton's, torchvision's and those of compiled extensions."""

import ctypes
import functools
import os
import re
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal

import torch

from ...core.trace.notes import UnseenKernel
from ...core.trace.shared import Kernel
from ..gpu.autocast import KEY, cast
from ..gpu.backend import library, native, tensors_in
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of, is_on_device
from ..gpu.plan import spec_of
from ..gpu.values import known_values
from ..imports import when_imported, wrap_on_import
from ..patches import Function, wrap


def install(gpu: VirtualGpu) -> None:
    wrap(ExtensionFileLoader, "exec_module", partial(_load, gpu))
    wrap_on_import("triton.runtime.jit", "JITFunction.run", partial(_run, gpu))
    wrap_on_import("triton.runtime.driver", "_create_driver", lambda original: _Driver(gpu))
    # Every configuration takes the same time, so the first is chosen.
    tuner = partial(wrap_on_import, "triton.runtime.autotuner")
    tuner("Autotuner._bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])
    tuner("Autotuner.check_disk_cache", lambda original, tuner, key, configs, tune: tune(), required=False)
    when_imported("torchvision.ops", _autocast_operators)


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
    """Record a kernel that goes past torch's dispatcher. `arguments` are the tensors it reads, and plain values."""
    with native.DisableTorchFunction():
        plain = ((name, spec_of(each) if isinstance(each, torch.Tensor) else each) for name, each in arguments.items())
        kernel = _kernel(operator, tuple(plain), tuple(map(spec_of, written)), flops, kind, backend)
        gpu.launch(gpu.tracker.here(), kernel)
        for tensor in written:
            if is_on_device(tensor):
                buffer_of(tensor).content = None


@functools.cache
def _kernel(operator: str, arguments: Any, outputs: Any, flops: int, kind: Any, backend: str | None) -> Kernel:
    return Kernel(operator, dict(arguments), list(outputs), flops, backend, kind=kind)


# Compiled extensions that take tensors through pybind11, such as apex's and those of `cpp_extension.load`.
# What they do through torch is seen. Their own kernels are not, and one that checks for a real CUDA tensor cannot run.

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_WANTS_A_REAL_CARD = re.compile(r"cuda|\bgpu\b|nvidia", re.IGNORECASE)


def _load(gpu: VirtualGpu, original: Function, loader: ExtensionFileLoader, module: ModuleType) -> None:
    original(loader, module)
    if not loader.path.startswith(_TORCH_FOLDER) and _takes_tensors(loader.path):
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType):
                wrap(module, name, partial(_call, gpu, f"{module.__name__}.{name}"))


def _takes_tensors(path: str) -> bool:
    """Whether it is linked to torch's Python library: a symbol is also looked for in what a library depends on."""
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False


def _call(gpu: VirtualGpu, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_on_device, tensors_in((args, kwargs)))):
        return original(*args, **kwargs)
    gpu.note(UnseenKernel("extension", name))
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _WANTS_A_REAL_CARD.search(str(error)):
            raise
        gpu.give_up(
            f"It calls {name}, a compiled extension that needs a real card, so its outputs are unknown. Switch to the "
            "library's plain PyTorch path, or wrap the call in torch.library.custom_op with a register_fake."
        )


# Triton (tried on 3.8): a launch is recorded with its tensors, and never compiled.
# A Triton kernel cannot allocate, so memory is right. Its arithmetic is unknown.

_COMPILED = SimpleNamespace(
    n_regs=32, n_spills=0, asm={}, metadata=SimpleNamespace(shared=0, num_warps=4), _init_handles=lambda: None
)
"""What scripts read of a compiled kernel, to choose their grid."""


def _run(gpu: VirtualGpu, original: Function, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **named: Any) -> Any:
    if warmup:
        return _COMPILED
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | named
    unwrapped = {name: getattr(value, "base", value) for name, value in arguments.items()}  # A tensor descriptor's.
    tensors = {name: value for name, value in unwrapped.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.is_cpu and tensor.numel() and not tensor.is_pinned():
            raise ValueError(f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)")
        if not tensor.is_cpu and _may_be_written(tensor):
            buffer_of(tensor).content = None
    gpu.note(UnseenKernel("triton", kernel.fn.__name__))
    # Each tensor is taken to move once. Which of them are written does not show, so the newest stands for those.
    outputs = [each for each in tensors.values() if not each.is_cpu and buffer_of(each).content is None]
    written = sorted(outputs, key=lambda each: buffer_of(each).id)[-1:]
    read = {name: each for name, each in tensors.items() if not written or each is not written[0]}
    launch(gpu, f"triton::{kernel.fn.__name__}", read, written, kind="opaque")
    return _COMPILED


def _may_be_written(tensor: torch.Tensor) -> bool:
    """Labels, lengths and offsets keep their values. An output starts empty or filled with one value."""
    values = None if tensor.is_floating_point() else known_values(tensor)
    return values is None or not values.numel() or bool((values == values[(0,) * values.dim()]).all())


class _Driver:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self.utils = self

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def get_current_stream(self, device: Any = None) -> int:
        return self._gpu.tracker.here().stream

    def get_active_torch_device(self) -> torch.device:
        return self._gpu.device

    def get_device_interface(self) -> ModuleType:
        return torch.cuda

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._gpu.card.capability

    def get_current_target(self) -> Any:
        major, minor = self._gpu.card.capability
        return __import__("triton.backends.compiler").backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)

    def get_benchmarker(self) -> Function:
        return lambda function, quantiles=None, **_: [1.0] * len(quantiles) if quantiles else 1.0

    def get_device_properties(self, device: Any) -> dict[str, int]:
        card: Any = torch.cuda.get_device_properties(0)
        return {
            "multiprocessor_count": card.multi_processor_count,
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "sm_clock_rate": card.clock_rate,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
            "warpSize": card.warp_size,
        }


# torchvision (tried on 0.29): under autocast its operators compute in fp32, by a rule that it gives only to CUDA.

_OPERATORS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


def _autocast_operators(module: ModuleType) -> None:
    for name in _OPERATORS:
        if operator := getattr(torch.ops.torchvision, name, None):
            library("torchvision").impl(name, partial(_in_fp32, operator), KEY)


def _in_fp32(operator: Any, first: torch.Tensor, *args: Any) -> Any:
    with native._ExcludeDispatchKeyGuard(native.DispatchKeySet(getattr(native.DispatchKey, KEY))):
        result = operator(*(cast(each, torch.float32) for each in (first, *args)))
        if isinstance(result, tuple):
            return result[0].to(first.dtype), *result[1:]
        return result.to(first.dtype) if result.is_floating_point() else result
