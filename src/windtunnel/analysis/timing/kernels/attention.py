"""Fused attention. A block of queries stays in an SM while the keys that it may see stream past."""

from math import ceil, prod

from windtunnel.analysis.timing.card import Card, overlapped
from windtunnel.analysis.timing.kernels.tensors import moved_bytes
from windtunnel.analysis.timing.precision import kernel_precision
from windtunnel.core.trace.shared import Kernel

_QUERY_BLOCK, _KEY_BLOCK = 128, 64
# Backward does five matrix products for forward's two. The measurements are of forward alone, so its efficiency
# against forward is assumed.
_BACKWARD_PRODUCTS, _BACKWARD_EFFICIENCY = 2.5, 0.9
# Kernels written with `mma.sync` reach about 62% of a Hopper's peak. We take no later card to do more in a cycle.
_MOST_WARP_FLOPS_PER_CYCLE = 2350
# The memory-efficient kernel against FlashAttention-2, forward and backward. Assumed too.
_EFFICIENT_SLOWDOWN = {False: 1.7, True: 2.2}
_TF32_PRODUCTS_FOR_FP32 = 3
_DROPOUT_CYCLES = 0.06
# To begin and end a block. The serving kernels that were measured spend far more there, on their paged caches.
_BLOCK_CYCLES = 4000


def attention_seconds(kernel: Kernel, card: Card) -> float:
    arguments, is_backward = kernel.arguments, "backward" in kernel.name
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    queries, keys = query.shape[-2], key.shape[-2]
    design = card.architecture.matrix_unit if kernel.backend == "cudnn" else "warp"
    fit = card.fit.attention.get(design, card.fit.attention["warp"])

    widths = sum(32 * ceil(each.shape[-1] / 32) for each in (query, value))
    score_cycles = 2 * widths / (_flops_per_cycle(kernel, design, card) * fit.efficiency) + fit.score_cycles
    if is_backward:
        score_cycles *= _BACKWARD_PRODUCTS / _BACKWARD_EFFICIENCY
    if kernel.backend == "efficient" and query.item_bytes == 2:
        score_cycles *= _EFFICIENT_SLOWDOWN[is_backward]
    score_cycles += _DROPOUT_CYCLES * bool(arguments.get("dropout_p"))

    rows = _QUERY_BLOCK if queries > _KEY_BLOCK else _KEY_BLOCK
    seen = min(keys, (min(queries, keys) + rows) / 2) if arguments.get("is_causal") else keys
    block_cycles = rows * _KEY_BLOCK * ceil(seen / _KEY_BLOCK) * score_cycles + _BLOCK_CYCLES * (1 + is_backward)
    blocks = prod(query.shape[:-2]) * ceil(queries / rows)
    # The SMs finish at different times, half a block apart on average.
    arithmetic = max(blocks + card.sm_count / 2, card.sm_count) * block_cycles / card.cycles_per_second
    # Backward sums the query's gradient in an fp32 buffer, which other kernels clear and convert.
    around = card.memory_seconds(query.numel * (8 + 3 * query.item_bytes)) if is_backward else 0
    return around + overlapped(arithmetic, card.memory_seconds(moved_bytes(kernel)))


def useful_flops(kernel: Kernel) -> float:
    """Without the half that a causal mask skips, and without the product that backward computes again."""
    share = 0.5 if kernel.arguments.get("is_causal") else 1
    return kernel.flops * share * (2 / _BACKWARD_PRODUCTS if "backward" in kernel.name else 1)


def _flops_per_cycle(kernel: Kernel, design: str, card: Card) -> float:
    precision = kernel_precision(kernel, card.gpu)
    rate = card.flops_per_second(precision) / card.cycles_per_second
    if precision.name == "tf32":
        return min(rate, _MOST_WARP_FLOPS_PER_CYCLE / 2) / _TF32_PRODUCTS_FOR_FP32 / _EFFICIENT_SLOWDOWN[False]
    if precision.unit == "cuda-cores":
        return rate / _EFFICIENT_SLOWDOWN[False]
    return rate if design == "asynchronous" else min(rate, _MOST_WARP_FLOPS_PER_CYCLE)
