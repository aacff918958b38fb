"""Triton (tried on 3.8): a launch is recorded with its tensors, and never compiled.

A Triton kernel cannot allocate, so memory is right. Its arithmetic is unknown.
"""

from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ...core.trace.notes import UnseenKernel
from ..gpu.contents import known_values
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of
from ..patches import Function, wrap
from .launches import launch

_COMPILED = SimpleNamespace(
    n_regs=32, n_spills=0, asm={}, metadata=SimpleNamespace(shared=0, num_warps=4), _init_handles=lambda: None
)
"""What scripts read of a compiled kernel, to choose their grid."""


def record_launches(gpu: VirtualGpu, jit: ModuleType) -> None:
    wrap(jit, "JITFunction.run", partial(_run, gpu))


def skip_tuning(gpu: VirtualGpu, autotuner: ModuleType) -> None:
    """Every configuration takes the same time, so the first is chosen."""
    wrap(autotuner, "Autotuner._bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])
    wrap(autotuner, "Autotuner.check_disk_cache", lambda original, tuner, key, configs, tune: tune(), required=False)


def answer_for_the_driver(gpu: VirtualGpu, driver: ModuleType) -> None:
    wrap(driver, "_create_driver", lambda original: _Driver(gpu))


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
