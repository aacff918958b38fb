"""The inference fast path of `MultiheadAttention` and `TransformerEncoderLayer`, whose temporaries can be large."""

from typing import Any

import torch
from torch.nn.functional import layer_norm, linear

from ....core.trace.notes import Simplification
from ..backend import aten, implement
from ..gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:
    def stays_padded(*_: Any) -> bool:
        gpu.note(Simplification("padding-kept"))
        return False

    implement("_native_multi_head_attention", _attention)
    implement("_transformer_encoder_layer_fwd", _encoder_layer)
    # A yes would make `TransformerEncoder` drop the padding, through nested tensors, which the virtual GPU lacks.
    implement("_nested_tensor_from_mask_left_aligned", stays_padded)


def _attention(
    query: Any, key: Any, value: Any, width: int, heads: int, weight: Any, bias: Any, out_weight: Any, out_bias: Any,
    mask: Any = None, need_weights: bool = True, average: bool = True, mask_type: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    sources = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = (linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in sources)
    weights = None
    if mask is None and not need_weights and width // heads % 8 == 0:
        context = aten.scaled_dot_product_attention(query, key, value)
    else:
        weights = (query @ key.transpose(-1, -2)).softmax(-1)
        context = weights @ value
    output = linear(context.transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average else weights) if need_weights and weights is not None else None


def _encoder_layer(source: Any, width: int, heads: int, *args: Any) -> Any:
    weight, bias, out_weight, out_bias, uses_gelu, norm_first, eps = args[:7]
    norms, feed = args[7:11], args[11:15]
    mask = args[15] if len(args) > 15 else None

    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False)[0]

    def feed_forward(x: Any) -> Any:
        hidden = torch._addmm_activation(feed[1], x.flatten(0, 1), feed[0].t(), use_gelu=uses_gelu)
        return linear(hidden, *feed[2:]).view_as(x)

    for block, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            source = block(layer_norm(source, (width,), scale, shift, eps)).add_(source)
        else:
            source = layer_norm(block(source).add_(source), (width,), scale, shift, eps)
    return source
