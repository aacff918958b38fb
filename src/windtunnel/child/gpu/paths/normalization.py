"""Softmax, batch norm and group norm as CUDA decomposes them."""

from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from ..backend import aten, native, replace_composite
from ..card import TORCH_RELEASE
from ..gpu import VirtualGpu

# The largest batches that cuDNN's batch norm takes, from PyTorch's `Normalization.cpp`.
_MOST_SAMPLES = {True: 880_801, False: 65_535}
_GROUP_NORM_KERNEL_COPIES_FROM = (2, 14)


def install(gpu: VirtualGpu) -> None:
    replace_composite("softmax.int", partial(_softmax, aten._softmax.default))
    replace_composite("log_softmax.int", partial(_softmax, aten._log_softmax.default))
    replace_composite("batch_norm", _batch_norm)
    if TORCH_RELEASE < _GROUP_NORM_KERNEL_COPIES_FROM:
        replace_composite("group_norm", _group_norm)


def _softmax(kernel: Any, tensor: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """From fp16 to fp32 the kernel converts as it goes. Any other change of dtype is a copy."""
    with native.DisableTorchFunction():
        if tensor.dtype is torch.float16 and dtype is torch.float32:
            return kernel(tensor, dim, True)
        return kernel(tensor if dtype is None else tensor.to(dtype), dim, False)


def _group_norm(tensor: torch.Tensor, *args: Any) -> Any:
    """A channels-last input is copied, and it is the copy that backward keeps."""
    with native.DisableTorchFunction():
        return aten.group_norm.default._op_dk(native.DispatchKey.CompositeImplicitAutograd, tensor.contiguous(), *args)


def _batch_norm(tensor: torch.Tensor, *args: Any) -> Any:
    with native.DisableTorchFunction():
        weight, bias, mean, variance, training, _, _, cudnn_enabled = args
        if not (cudnn_enabled and _suits_cudnn(tensor, weight, bias, training)):
            return aten._batch_norm_impl_index(tensor, *args)[0]
        for name, each in (("running_mean", mean), ("running_var", variance), ("weight", weight), ("bias", bias)):
            if each is not None and each.numel() != tensor.shape[1]:
                raise RuntimeError(f"{name} should contain {tensor.shape[1]} elements not {each.numel()}")
        return aten.cudnn_batch_norm(tensor.contiguous(memory_format=suggest_memory_format(tensor)), *args[:-1])[0]


def _suits_cudnn(tensor: torch.Tensor, weight: Any, bias: Any, training: bool) -> bool:
    return bool(
        weight is not None
        and bias is not None
        and tensor.dtype is not torch.bfloat16
        and weight.dtype == torch.promote_types(tensor.dtype, torch.float32)
        and tensor.dim() >= 3
        and tensor.shape[0] <= _MOST_SAMPLES[training]
        and 0 < tensor.numel() < 2**31 - 1
    )
