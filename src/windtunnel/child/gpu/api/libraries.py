"""The settings of cuBLAS, cuSOLVER and cuFFT under `torch.backends.cuda`, which would ask for the real libraries."""

from typing import Any

import torch

from ..backend import native
from ..gpu import VirtualGpu
from ..scratch import cublas_workspace_bytes

# The defaults of torch's `CublasHandlePool.cpp` and `CuFFTPlanCache.h`.
_CUBLAS_LT_WORKSPACE_BYTES, _MOST_FFT_PLANS = 1 << 20, 4096


def install(gpu: VirtualGpu) -> None:
    def set_workspace(size_bytes: int) -> None:
        gpu.workspace_bytes = size_bytes

    _keep("_get_linalg_preferred_backend", "_set_linalg_preferred_backend", native._LinalgBackend.Default)
    _keep("_get_blas_preferred_backend", "_set_blas_preferred_backend", native._BlasBackend.Cublas)
    _keep("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize", _CUBLAS_LT_WORKSPACE_BYTES)
    native._cuda_getCublasWorkspaceSize = lambda: cublas_workspace_bytes(gpu.card, gpu.workspace_bytes)
    native._cuda_setCublasWorkspaceSize = set_workspace
    plans: Any = torch.backends.cuda.cuFFTPlanCache
    plans.size, plans.max_size, plans.clear = 0, _MOST_FFT_PLANS, lambda self: None


def _keep(getter: str, setter: str, default: Any) -> None:
    """A setting that can be read back, and changes nothing that is rehearsed."""
    kept = [default]
    setattr(native, getter, lambda: kept[-1])
    setattr(native, setter, kept.append)
