"""How CUDA runs a convolution, after `Convolution.cpp` and `ConvUtils.h` in PyTorch."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from .backend import native
from .card import Card


def convolution_format(call: Any) -> torch.memory_format:
    """cuDNN answers in channels-last where the input or the weight is in it."""
    if native._get_cudnn_enabled() and torch.float64 not in (call.input.dtype, call.weight.dtype):
        for tensor in (call.input, call.weight):
            if (found := suggest_memory_format(tensor)) != torch.contiguous_format:
                return found
    return torch.contiguous_format


def convolution_backend(card: Card, call: Any) -> str:
    """`cudnn`, or torch's own `depthwise` or `im2col` kernel."""
    has_cudnn = native._get_cudnn_enabled() and (call.input.dtype is not torch.bfloat16 or card.capability >= (8, 0))
    if call.transposed or call.groups == 1 or call.groups != call.input.shape[1]:
        return "cudnn" if has_cudnn else "im2col"
    if has_cudnn and convolution_format(call) != torch.contiguous_format:
        return "cudnn"
    height, width = [1, *call.weight.shape[2:]][-2:]
    # cuDNN has tuned kernels only for plain fp16 filters of these sizes.
    is_tuned = (
        call.input.dtype is torch.float16
        and card.capability >= (7, 0)
        and call.input.dim() <= 4
        and max(call.dilation) == 1
        and call.groups >= 32
        and (height == 1 or (height == width and width in (1, 3, 5)))
    )
    return "cudnn" if has_cudnn and is_tuned else "depthwise"
