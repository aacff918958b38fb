"""`torch.cuda`'s memory statistics and controls, answered by the live allocator."""

from typing import Any

import torch

from ...patches import provide
from ..backend import native
from ..gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:
    memory = gpu.memory

    def reset_peaks(device: int) -> None:
        memory.update_peaks()
        memory.allocator.reset_peaks()

    def clear_workspaces() -> None:
        while gpu.workspaces:
            memory.release(gpu.workspaces.popitem()[1])

    def set_caching(is_on: bool) -> None:
        if not is_on:
            gpu.give_up("It switches off torch's caching allocator, and only that allocator is modelled.")

    def snapshot(*_: Any) -> dict[str, Any]:
        return {"segments": memory.allocator.segments(), "device_traces": [[]]}

    for prefix, names in _SHARED_NAMES.items():
        functions = (
            lambda device: memory.allocator.stats(),
            reset_peaks,
            lambda device: memory.allocator.reset_accumulated(),
            lambda: memory.empty_cache(gpu.tracker.here()),
        )
        provide(native, **{prefix + name: function for name, function in zip(names, functions, strict=True)})
    provide(
        native,
        _accelerator_isAllocatorInitialized=torch.cuda.is_initialized,
        _accelerator_getMemoryInfo=lambda device: gpu.memory_info(),
        _accelerator_setAllocatorSettings=memory.configure,
        _accelerator_emptyHostCache=lambda: None,
        _cuda_setMemoryFraction=lambda fraction, device: memory.set_fraction(fraction),
        _cuda_getMemoryFraction=lambda device: memory.allocator.settings.per_process_memory_fraction,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_clearCublasWorkspaces=clear_workspaces,
        _cuda_memorySnapshot=snapshot,
        _cuda_hostMemoryStats=dict,
        _cuda_cudaCachingAllocator_is_enabled=lambda: True,
        _cuda_cudaCachingAllocator_enable=set_caching,
        _cuda_cudaCachingAllocator_raw_alloc=lambda size_bytes, stream: memory.reserve(size_bytes, gpu.tracker.here()),
        _cuda_cudaCachingAllocator_raw_delete=memory.release,
        _cuda_getMemoryMetadata=lambda: "",
    )
    provide(native, **dict.fromkeys(_IGNORED, lambda *args: None))


_SHARED_NAMES = {
    "_cuda_": ("memoryStats", "resetPeakMemoryStats", "resetAccumulatedMemoryStats", "emptyCache"),
    "_accelerator_": ("getDeviceStats", "resetPeakStats", "resetAccumulatedStats", "emptyCache"),
}
_IGNORED = (
    "_cuda_attach_out_of_memory_observer",
    "_cuda_record_memory_history",
    "_cuda_record_memory_history_legacy",
    "_cuda_resetAccumulatedHostMemoryStats",
    "_cuda_resetPeakHostMemoryStats",
    "_cuda_setMemoryMetadata",
    "_cuda_annotateMemory",
    "_host_emptyCache",
)
