"""What `torch.cuda` and `torch.backends` say of the device.

Where torch's Python code rests on a function of `torch._C`, that one is replaced, so that every alias follows.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch

from ...patches import Function, provide, replace, wrap
from ..backend import native
from ..card import Card
from ..gpu import VirtualGpu
from ..refusals.devices import check_ordinal
from .properties import Properties

_DTYPES = [each for each in vars(torch).values() if isinstance(each, torch.dtype)]


def install(gpu: VirtualGpu) -> None:
    cuda: Any = torch.cuda
    card, driver = gpu.card, _Driver(gpu.rank.gpus_per_node)
    provide(
        native,
        _has_cuda=True,
        _has_cudnn=True,
        _broadcast=lambda tensor, devices: [tensor.to(device) for device in devices],
        _scatter=lambda tensor, devices, sizes, dim, streams: [tensor.to("cuda")],  # `DataParallel` on its one GPU.
        _gather=lambda tensors, dim, target: torch.cat(tensors, dim).to("cpu" if target == -1 else "cuda"),
        _cuda_canDeviceAccessPeer=lambda one, other: one != other,
        _cuda_init=driver.start,
        _cuda_getDeviceCount=driver.count_devices,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=_select,
        _cuda_hasPrimaryContext=lambda index: True,
        _cuda_getArchFlags=lambda: "sm_{}{}".format(*card.capability),
        _cuda_ipc_collect=lambda: None,
        _cuda_sleep=lambda cycles: None,
        _cuda_set_sync_debug_mode=lambda mode: None,
        _cuda_get_sync_debug_mode=lambda: 0,
        _cuda_set_cudnn_benchmark_limit=lambda limit: None,
        _cuda_get_cudnn_benchmark_limit=lambda: 10,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _accelerator_getDeviceCapability=lambda index: {"supported_dtypes": set(_DTYPES)},
    )
    replace(native, "_accelerator_getDeviceIndex", lambda: 0)
    for name in ("setDeviceIndex", "exchangeDevice", "maybeExchangeDevice"):
        replace(native, f"_accelerator_{name}", _select)
    runtime = SimpleNamespace(
        cudaMemGetInfo=lambda index: gpu.memory_info(),
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaHostRegister=lambda *_: 0,
        cudaHostUnregister=lambda *_: 0,
        cudaGetErrorString=lambda error: "unknown error" if error else "no error",
        cudaError=SimpleNamespace(success=0),
    )
    replace(cuda, "_cudart", runtime)
    cuda._queued_calls.clear()  # They check the wheel's compiled architectures against the card.
    replace(cuda, "_device_count_nvml", lambda: -1)  # Which would count this machine's own cards.
    replace(cuda, "_exchange_device", _select)
    replace(cuda, "_maybe_exchange_device", lambda index: _select(index))  # Dynamo tells the two apart by identity.
    replace(cuda, "_CudaDeviceProperties", Properties)  # Dynamo takes an instance of this for a constant.
    provide(cuda, _get_device_properties=lambda index: Properties(card))
    replace(cuda, "graphs._cuda_isCurrentStreamCapturing", lambda: False)
    replace(cuda, "nvtx._nvtx", _Nvtx())
    for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"):
        replace(cuda, name, lambda device=None: 0)
    replace(cuda, "device_memory_used", lambda device=None: card.read("capacity_bytes") - gpu.memory_info()[0])
    for owner in (cuda, cuda.memory):
        replace(owner, "list_gpu_processes", lambda device=None: "GPU:0")
    wrap(torch.autograd.profiler, "profile.__init__", _profile_the_host)
    # A made-up probability sums to nothing in particular, and a real run's would pass.
    torch.distributions.Distribution.set_default_validate_args(False)
    _install_fork_check()
    _install_versions(card)


def _profile_the_host(original: Function, /, *args: Any, **options: Any) -> None:
    """The profiler would ask the backend to time each operator, and print a stack trace for each refusal."""
    options.pop("use_cuda", None)
    original(*args, **options | {"use_device": None, "use_cpu": True})


class _Driver:
    def __init__(self, present: int) -> None:
        self._present = present
        self._has_seen_a_card = False

    def count_devices(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and visible.strip() in ("", "-1"):
            return 0
        self._has_seen_a_card = True
        return self._present if visible is None else min(len(visible.split(",")), self._present)

    def start(self) -> None:
        """The real driver reads the variable only once, so hiding the cards later does nothing."""
        if not (self._has_seen_a_card or self.count_devices()):
            raise RuntimeError("No CUDA GPUs are available")


def _select(index: int) -> int:
    if index > 0:
        check_ordinal(torch.device("cuda", index))
    return 0


def _install_fork_check() -> None:
    """CUDA cannot be used in a process that was forked after it started."""

    def after_fork() -> None:
        was_started = torch.cuda._initialized
        replace(torch.cuda, "_is_in_bad_fork", lambda: was_started)

    replace(torch.cuda, "_is_in_bad_fork", lambda: False)
    os.register_at_fork(after_in_child=after_fork)


def _install_versions(card: Card) -> None:
    major, minor, patch = card.cudnn
    replace(torch.version, "cuda", card.read("cuda_version"))
    replace(torch.version, "hip", None)
    replace(torch.backends.cudnn, "m._init", lambda: True)
    replace(torch.backends.cudnn, "m.version", lambda: major * 10000 + minor * 100 + patch)
    provide(type(torch.backends.cudnn), benchmark_limit=10)


class _Nvtx:
    def __getattr__(self, name: str) -> Any:
        return lambda *args: 0
