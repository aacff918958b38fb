"""The GPUs that runs can be spread over."""

import contextlib
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    id: str
    """As CUDA_VISIBLE_DEVICES takes it."""
    model: str | None = None


def visible_gpus() -> list[Gpu]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return _installed_gpus()
    gpus = []
    for entry in map(str.strip, listed.split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break  # As CUDA does, which is how -1 hides them all.
        gpus.append(Gpu(entry))
    return gpus


def _installed_gpus() -> list[Gpu]:
    """By UUID, since NVML and CUDA number the cards differently."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    return []
