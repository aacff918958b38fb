"""torchvision (tried on 0.29): under autocast its operators compute in fp32, by a rule that it gives only to CUDA."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from ..gpu.autocast import KEY, cast
from ..gpu.backend import library, native
from ..gpu.gpu import VirtualGpu

_OPERATORS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


def autocast_operators(gpu: VirtualGpu, module: ModuleType) -> None:
    for name in _OPERATORS:
        if operator := getattr(torch.ops.torchvision, name, None):
            library("torchvision").impl(name, partial(_in_fp32, operator), KEY)


def _in_fp32(operator: Any, first: torch.Tensor, *args: Any) -> Any:
    with native._ExcludeDispatchKeyGuard(native.DispatchKeySet(getattr(native.DispatchKey, KEY))):
        result = operator(*(cast(each, torch.float32) for each in (first, *args)))
        if isinstance(result, tuple):
            return result[0].to(first.dtype), *result[1:]
        return result.to(first.dtype) if result.is_floating_point() else result
