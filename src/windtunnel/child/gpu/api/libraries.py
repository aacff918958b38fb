"""The settings of cuBLAS, cuSOLVER and cuFFT under `torch.backends.cuda`, which would ask for the real libraries."""

from typing import Any

import torch

from ...patches import provide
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
    provide(
        native,
        _cuda_getCublasWorkspaceSize=lambda: cublas_workspace_bytes(gpu.card, gpu.workspace_bytes),
        _cuda_setCublasWorkspaceSize=set_workspace,
    )
    provide(torch.backends.cuda.cuFFTPlanCache, size=0, max_size=_MOST_FFT_PLANS, clear=lambda self: None)


def _keep(getter: str, setter: str, default: Any) -> None:
    """A setting that can be read back, and changes nothing that is rehearsed."""
    kept = [default]
    provide(native, **{getter: lambda: kept[-1], setter: kept.append})
