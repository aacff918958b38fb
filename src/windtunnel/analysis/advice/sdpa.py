"""The call of `scaled_dot_product_attention` that computes the same as attention that misses the fused kernels."""

from math import isclose, prod

from windtunnel.analysis.advice.attention_calls import Unfused
from windtunnel.analysis.advice.places import frames, owner
from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.trace.causes import Refusal
from windtunnel.core.trace.notes import OwnSdpa
from windtunnel.core.trace.shared import Kernel

USE_FUSED_BACKENDS = (
    "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
    "backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]\n"
    "with sdpa_kernel(backends):"
)
_LIBRARY_FIXES = {
    "timm": "timm.layers.set_fused_attn(True)  # before the model is made",
    "diffusers": "from diffusers.models.attention_processor import AttnProcessor2_0\n"
    "model.set_attn_processor(AttnProcessor2_0())",
}
# By the memory-efficient backend's objection, since it is the least demanding.
_FALLBACK_FIXES = {
    Refusal.SWITCHED_OFF: USE_FUSED_BACKENDS,
    Refusal.BATCH_SIZES: "k, v = (t.expand(len(q), -1, -1, -1) for t in (k, v))",
    Refusal.HEAD_COUNTS: "k, v = (t.expand(-1, q.size(1), -1, -1) for t in (k, v))",
    Refusal.GROUPED_QUERY: "k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))",
    Refusal.STRIDE: "q, k, v = (t.contiguous() for t in (q, k, v))  # and the mask",
    Refusal.HEAD_SIZE: "size = q.size(-1)\nq, k, v = (F.pad(t, (0, -size % 8)) for t in (q, k, v))\n"
    "# Then give the call scale=size**-0.5, and take y[..., :size].",
    Refusal.DTYPE: "q, k, v = q.float(), k.float(), v.float()",
}
_MASKS, _BIASES, _SCALES = ("masked_fill", "where"), ("add",), ("mul", "div")
# These cast, copy, drop out or keep the softmax stable.
_HARMLESS = ("bmm", "baddbmm", "copy", "native_dropout", "amax", "max", "sub", "_softmax", "_safe_softmax")
_UNDERSTOOD = (*_MASKS, *_BIASES, *_SCALES, *_HARMLESS)


def fused_code(job: Subject, call: Unfused) -> str | None:
    """None where no fused kernel is known to compute the same."""
    if call.backend == "math":
        reason = refusal(call)
        if reason == Refusal.NOT_4D:
            return _to_four_dimensions(call)
        return next((fix for known, fix in _FALLBACK_FIXES.items() if reason.startswith(known)), None)
    if is_multihead(call):
        return "need_weights=False,  # in this call, if the weights are not used"
    if call.dtype == "float64" or any(_name(each) not in _UNDERSTOOD for each in call.work):
        return None
    if (library := owner(call.softmax.context)) == "transformers":
        return 'attn_implementation="sdpa",  # in from_pretrained or the config' if _offers_sdpa(job, call) else None
    return _LIBRARY_FIXES.get(library) if library else _written_out(call)


def refusal(call: Unfused) -> str:
    return call.softmax.kernel.refused.get("efficient", Refusal.SWITCHED_OFF)


def is_multihead(call: Unfused) -> bool:
    return any(frame.function == "multi_head_attention_forward" for frame in frames(call.softmax.context))


def _offers_sdpa(job: Subject, call: Unfused) -> bool:
    """`from_pretrained` raises for a model that does not."""
    files = {f"{note.python_module.rpartition('.')[2]}.py" for note in job.trace.of(OwnSdpa)}
    return any(frame.file.endswith(tuple(files)) for frame in frames(call.softmax.context))


def _written_out(call: Unfused) -> str:
    """Whether a mask is causal is not known, so that is left for the user to say."""
    names, arguments = {_name(each) for each in call.work}, ["q, k, v,  # batch, heads, length, head size"]
    is_masked = not names.isdisjoint(_MASKS)
    if not names.isdisjoint(_BIASES) or ("baddbmm" in names and call.scores.kernel.arguments.get("beta")):
        arguments.append(f"attn_mask=bias,  # all that is added{', and -inf where masked' * is_masked}")
    elif is_masked:
        arguments.append("attn_mask=keep,  # True to attend. If causal: is_causal=True")
    if rate := next((each.arguments["p"] for each in call.work if _name(each) == "native_dropout"), None):
        arguments.append(f"dropout_p={rate:g} if self.training else 0.0,")
    scale = _scale(call)
    if scale is None:
        arguments.append("scale=1.0,  # multiply q by what now multiplies the scores")
    elif not isclose(scale, call.query.shape[-1] ** -0.5, rel_tol=1e-4):
        arguments.append(f"scale={scale:g},  # with q and k as they are multiplied now")
    lines = ["y = F.scaled_dot_product_attention(", *(f"    {each}" for each in arguments), ")"]
    return "\n".join(lines)


def _scale(call: Unfused) -> float | None:
    """None where a tensor scales the scores."""
    factors = [call.scores.kernel.arguments.get("alpha", 1)]
    for kernel in (each for each in call.work if _name(each) in _SCALES):
        if not isinstance(other := kernel.arguments["other"], int | float):
            return None
        factors.append(other if _name(kernel) == "mul" else 1 / other)
    return float(prod(factors))


def _to_four_dimensions(call: Unfused) -> str:
    rank = len(call.softmax.kernel.outputs[0].shape)
    if rank < 4:  # A new first dimension leaves a mask to broadcast as it did.
        return "q, k, v = q[None], k[None], v[None]  # and y[0] after the call"
    return "q, k, v = (t.flatten(0, -4) for t in (q, k, v))  # and unflatten y"


def _name(kernel: Kernel) -> str:
    return kernel.name.removesuffix("_")
