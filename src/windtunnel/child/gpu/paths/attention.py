"""`scaled_dot_product_attention` as CUDA decomposes it, after `attention.cpp` in PyTorch."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from ...patches import replace
from ..backend import aten, implement, native, replace_composite
from ..gpu import VirtualGpu
from .attention_choice import Attention, backend_number, choose, objection

_ALIGNMENT = 8


def install(gpu: VirtualGpu) -> None:
    replace_composite("scaled_dot_product_attention", partial(_attend, gpu))
    implement("_fused_sdp_choice", partial(_fused_choice, gpu))
    replace(native, "_is_flash_attention_available", lambda: True)
    for backend, name in (("flash", "flash"), ("efficient", "mem_efficient"), ("cudnn", "cudnn")):
        replace(native, f"_can_use_{name}_attention", partial(_can_use, gpu, backend))


def _attend(gpu: VirtualGpu, *args: Any, scale: float | None = None, enable_gqa: bool = False) -> Any:
    call = Attention(*args)._replace(enable_gqa=enable_gqa)
    position = gpu.tracker.position
    with native.DisableTorchFunction():
        _validate(call)
        backend, refused = choose(gpu.card, call) if all(each.numel() for each in call[:3]) else ("math", {})
        position.backend = backend, tuple(refused.items())
        try:
            return _RUN[backend](call._replace(attn_mask=_as_bias(call)), scale)
        finally:
            position.backend = None


def _fused_choice(gpu: VirtualGpu, *args: Any, scale: float | None = None, enable_gqa: bool = False) -> int:
    return backend_number(choose(gpu.card, Attention(*args)._replace(enable_gqa=enable_gqa))[0])


def _can_use(gpu: VirtualGpu, backend: str, params: Any, debug: bool = False) -> bool:
    return objection(gpu.card, backend, Attention(*(getattr(params, name) for name in Attention._fields))) is None


def _validate(call: Attention) -> None:
    query, key, value, mask = call[:4]
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got "
            f"query.dtype: {query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {mask.dtype} and query.dtype: {query.dtype} instead."
        )
    if min(query.dim(), key.dim(), value.dim()) < 2 or query.shape[-1] != key.shape[-1]:
        raise RuntimeError(f"Expected query and key of one head size, but got {query.shape} and {key.shape} instead.")
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"Expected key and value of one length, but got {key.shape} and {value.shape} instead.")


def _as_bias(call: Attention) -> torch.Tensor | None:
    if call.attn_mask is None or call.attn_mask.dtype is not torch.bool:
        return call.attn_mask
    blocked = torch.scalar_tensor(-math.inf, dtype=call.query.dtype, device=call.attn_mask.device)
    return torch.where(call.attn_mask, 0.0, blocked)


def _flash(call: Attention, scale: float | None) -> Any:
    width = call.query.shape[-1]
    padded = [pad(each, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else each for each in call[:3]]
    output = aten._scaled_dot_product_flash_attention.default(*padded, call.dropout, call.is_causal, scale=scale)[0]
    return output[..., :width] if width % _ALIGNMENT else output


def _efficient(call: Attention, scale: float | None) -> Any:
    bias = call.attn_mask
    if bias is not None:
        if bias.dtype != call.query.dtype:
            raise RuntimeError("invalid dtype for bias - should match query's dtype")
        if bias.stride(-1) != 1 or any(step % _ALIGNMENT for step in bias.stride()[:-1]):
            bias = pad(bias, (0, _ALIGNMENT - bias.shape[-1] % _ALIGNMENT))[..., : bias.shape[-1]]
        bias = _for_every_score(call, bias)
    flags = call.needs_gradient, call.dropout, call.is_causal
    return aten._scaled_dot_product_efficient_attention.default(*call[:3], bias, *flags, scale=scale)[0]


def _cudnn(call: Attention, scale: float | None) -> Any:
    bias = None if call.attn_mask is None else _for_every_score(call, call.attn_mask)
    flags = call.needs_gradient, call.dropout, call.is_causal
    return aten._scaled_dot_product_cudnn_attention.default(*call[:3], bias, *flags, scale=scale)[0]


def _math(call: Attention, scale: float | None) -> Any:
    return aten._scaled_dot_product_attention_math.default(*call[:6], scale=scale, enable_gqa=call.enable_gqa)[0]


def _for_every_score(call: Attention, bias: torch.Tensor) -> torch.Tensor:
    return bias.expand(*call.query.shape[:3], call.key.shape[2])


_RUN = {"flash": _flash, "efficient": _efficient, "cudnn": _cudnn, "math": _math}
