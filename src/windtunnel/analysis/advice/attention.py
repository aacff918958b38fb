"""Attention that misses the fused kernels, or feeds them more than they need."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import prod

from windtunnel.analysis.advice.attention_calls import (
    Unfused,
    find_unfused,
    forward_launches,
    is_fused_attention,
)
from windtunnel.analysis.advice.edits import fused_attention, swapping
from windtunnel.analysis.advice.fusion import Fusion, lacks_bf16
from windtunnel.analysis.advice.places import also_at, at, heaviest, owner, site
from windtunnel.analysis.advice.sdpa import USE_FUSED_BACKENDS, fused_code, is_multihead, refusal
from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.causes import Refusal
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Kernel, TensorSpec

_MAX_KERNELS_AFTER_A_COPY = 12


def written_by_hand(job: Subject) -> Iterator[Finding]:
    """One finding for each fix, since an encoder's attention and a decoder's need different calls."""
    for code, calls in _by(job, "by-hand", lambda call: fused_code(job, call)).items():
        context = heaviest(job, (call.softmax for call in calls)).context
        gain, place = _gain_of_fusing(job, calls), at(context)
        who = f"{owner(context)} writes attention out" if owner(context) else "Attention is written out here"
        yield Finding(
            code=Code.ATTENTION_BY_HAND,
            severity=job.severity(gain) if code else "info",
            message=f"{'MultiheadAttention is asked for its weights' if is_multihead(calls[0]) else who}, so the "
            "whole matrix of scores is stored and read several times. A fused kernel never stores it"
            + ("." if code else ", but we know of none that takes this one's place.")
            + also_at((call.softmax.context for call in calls), place),
            fix=Fix(code=code).making("fused-attention") if code else None,
            gain=gain if code else None,
            **place,
        )


def math_fallback(job: Subject) -> Iterator[Finding]:
    for calls in _by(job, "math", refusal).values():
        if lacks_bf16(job, calls[0]):  # Which is part of the finding on bf16.
            continue
        launch = heaviest(job, (call.softmax for call in calls))
        gain, place = _gain_of_fusing(job, calls), at(launch.context)
        code = fused_code(job, calls[0])
        yield Finding(
            code=Code.ATTENTION_MATH_FALLBACK,
            severity=job.severity(gain),
            message="This attention silently falls back to the math backend, which stores all its scores in fp32. "
            f"Refused: {_describe_refusals(launch.kernel)}.{also_at((call.softmax.context for call in calls), place)}",
            fix=Fix(code=code) if code else None,
            gain=gain,
            **place,
        )


def mask_rules_out_flash(job: Subject) -> Iterator[Finding]:
    calls = [
        launch
        for launch in job.launches
        if is_fused_attention(launch.kernel) and launch.kernel.refused.get("flash") == Refusal.MASK
    ]
    if calls:
        sites = {site(launch.context) for launch in calls}
        both_ways = (each for each in job.launches if site(each.context) in sites)
        flash = {each: [_as_flash(each.kernel)] for each in both_ways if is_fused_attention(each.kernel)}
        context = heaviest(job, calls).context
        place = at(context)
        yield Finding(
            code=Code.ATTENTION_MASK,
            severity="info",  # The mask's values are not known, and one for padding has to stay.
            message="The mask rules out flash attention. One that is only causal, or masks nothing, can go."
            + also_at((each.context for each in calls), place),
            fix=None
            if owner(context)
            else Fix(code="is_causal=True,  # in place of attn_mask, if that is all that it says"),
            gain=job.gain(swapping(flash)),
            **place,
        )


def heads_copied(job: Subject) -> Iterator[Finding]:
    if copies := list(dict.fromkeys(_copies_of_heads(job))):
        sites, kernels = {site(each.context) for each in copies}, {each.kernel for each in copies}
        source = copies[0].kernel.arguments["src"]
        times = source.numel * source.item_bytes // source.size_bytes
        sums = [each for each in job.launches if site(each.context) in sites and each.kernel.name == "sum"]
        gain = job.gain(
            swapping(dict.fromkeys([*copies, *sums], ())),
            lambda life: 1 / times if life.kernel in kernels and site(life.context) in sites else 1,
        )
        yield Finding(
            code=Code.ATTENTION_HEADS_COPIED,
            severity="info" if owner(copies[0].context) else job.severity(gain),
            message=f"Each head of the keys and values is copied {times} times, to match the queries. "
            "The fused kernel can share them instead.",
            fix=Fix(code="enable_gqa=True,  # in the call, with k and v as they were before"),
            gain=gain,
            **at(copies[0].context),
        )


def deprecated_switch(job: Subject) -> Iterator[Finding]:
    for note in job.uses("sdp-kernel")[:1]:
        yield Finding(
            code=Code.SDP_KERNEL_DEPRECATED,
            severity="info",
            message="torch.backends.cuda.sdp_kernel is deprecated.",
            fix=Fix(code=USE_FUSED_BACKENDS),
            **at(note.stack),
        )


def _by(job: Subject, backend: str, key: Callable[[Unfused], str | None]) -> dict[str | None, list[Unfused]]:
    groups: dict[str | None, list[Unfused]] = defaultdict(list)
    for call in find_unfused(job):
        if call.backend == backend:
            groups[key(call)].append(call)
    return groups


def _gain_of_fusing(job: Subject, calls: list[Unfused]) -> Gain:
    fusion = Fusion(job, calls)
    return job.gain(swapping(fusion.kernels()), fusion.resize)


def _as_flash(kernel: Kernel) -> Kernel:
    query, key = kernel.arguments["query"], kernel.arguments["key"]
    return fused_attention(query, key, "flash", is_backward=kernel.name.endswith("backward"))


def _describe_refusals(kernel: Kernel) -> str:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for backend, reason in kernel.refused.items():
        by_reason[reason].append(backend)
    return "; ".join(f"{' and '.join(backends)} because {reason}" for reason, backends in by_reason.items())


def _copies_of_heads(job: Subject) -> Iterator[Launch]:
    """Copies of a broadcast tensor, each as large as the keys of a kernel soon after that can group its heads."""
    launches = forward_launches(job)
    for index, (context, kernel) in enumerate(launches):
        if is_fused_attention(kernel) and kernel.backend in ("flash", "cudnn"):
            for launch in launches[max(index - _MAX_KERNELS_AFTER_A_COPY, 0) : index]:
                source = launch.kernel.arguments["src"] if launch.kernel.name == "copy_" else None
                key, is_near = kernel.arguments["key"], launch.context.module == context.module
                if source and is_near and source.numel == key.numel and _repeats_each_head(source, key.shape[1]):
                    yield launch


def _repeats_each_head(source: TensorSpec, heads: int) -> bool:
    """As `enable_gqa` does. `repeat` tiles them instead, which pairs them with other queries."""
    spread = [axis for axis, step in enumerate(source.stride) if not step and source.shape[axis] > 1]
    follows_heads = spread in ([2], [3]) and prod(source.shape[spread[0] - 1 : spread[0] + 1]) == heads
    return len(source.shape) == 5 and follows_heads


RULES = (written_by_hand, math_fallback, mask_rules_out_flash, heads_copied, deprecated_switch)
