"""Matrix products, as cuBLAS runs them: the result is cut into tiles, and the SMs work through those in waves."""

from functools import lru_cache
from math import ceil, gcd, prod
from typing import NamedTuple

from windtunnel.analysis.timing.card import Card, overlapped
from windtunnel.analysis.timing.constants import Tiles
from windtunnel.analysis.timing.kernels.elementwise import contiguous_copies_seconds
from windtunnel.analysis.timing.kernels.tensors import moved_bytes
from windtunnel.analysis.timing.precision import Precision, kernel_precision
from windtunnel.core.trace.shared import Kernel, TensorSpec

VECTOR_BYTES = 16
_TILES = ((256, 128), (128, 128), (128, 64), (64, 64), (64, 32), (128, 16))
_SHORTEST_SPLIT = 256
_SPLIT_CYCLES = 3500
"""For the kernel that adds up the parts."""
# Rows that start at odd addresses are loaded an element at a time. Padding GPT-2's vocabulary from 50,257 to 50,304
# saved 8.8 ms on 1.9 TFLOP on an A100 (rasbt/LLMs-from-scratch, ch05/10_llm-training-speed), which gives this rate.
_ODD_FEED_BYTES_PER_CYCLE = 9.0
_FEED_GAIN_PER_DOUBLING = 1.7
_OPERANDS = (("mat1", "mat2"), ("batch1", "batch2"), ("self", "mat2"), ("input", "mat2"))


class Product(NamedTuple):
    """`batch` products of an m by k and a k by n matrix."""

    batch: int
    m: int
    n: int
    k: int
    item_bytes: int
    precision: Precision
    alignment_bytes: int = VECTOR_BYTES


def matmul_seconds(kernel: Kernel, card: Card) -> float:
    arguments, result = kernel.arguments, kernel.outputs[0]
    left, right = next([arguments[name] for name in names] for names in _OPERANDS if set(names) <= set(arguments))
    (m, k), n = left.shape[-2:], right.shape[-1]
    alignment = min(map(_alignment_bytes, (left, right, result)))
    product = Product(prod(left.shape[:-2]), m, n, k, left.item_bytes, kernel_precision(kernel, card.gpu), alignment)
    copies = contiguous_copies_seconds(card, (each for each in (left, right) if not _suits_cublas(each)))
    arithmetic = arithmetic_seconds(product, card)
    if product.precision.name == "fp32" and product.batch > 1 and min(m, n) <= 64:
        arithmetic *= card.fit.narrow_batch_factor.get(card.architecture.name, 1)
    return copies + with_memory(arithmetic, moved_bytes(kernel), product.precision, card)


def with_memory(arithmetic: float, size_bytes: float, precision: Precision, card: Card) -> float:
    return overlapped(arithmetic, card.memory_seconds(size_bytes), card.fit.tiles[_design(precision, card)].overlap)


def arithmetic_seconds(product: Product, card: Card) -> float:
    flops_per_cycle = card.flops_per_second(product.precision) / card.cycles_per_second
    design = card.fit.tiles[_design(product.precision, card)]
    return _cycles(product, design, flops_per_cycle, card.sm_count) * card.sm_count / card.cycles_per_second


@lru_cache(maxsize=1 << 16)
def _cycles(product: Product, design: Tiles, flops_per_cycle: float, sm_count: int) -> float:
    """With the best tile, and with the sum over k split among SMs where tiles are too few to fill them."""
    batch, m, n, k, item_bytes, precision, alignment = product
    feed = design.feed_bytes_per_cycle
    if precision.unit == "tensor-cores" and alignment < VECTOR_BYTES:
        feed = min(feed, _ODD_FEED_BYTES_PER_CYCLE * _FEED_GAIN_PER_DOUBLING ** (alignment.bit_length() - 2))
    long, short, best = max(m, n), min(m, n), float("inf")
    for rows, columns in _TILES:
        tiles = batch * ceil(long / rows) * ceil(short / columns)
        step_cycles = overlapped(2 * rows * columns / flops_per_cycle, (rows + columns) * item_bytes / feed)
        fixed_cycles = design.result_cycles * rows * columns
        for splits in {1, max(min(sm_count // tiles, k // _SHORTEST_SPLIT), 1)}:
            waves = tiles * splits / sm_count
            waves = max(waves + design.wave_rounding * (ceil(waves) - waves), 1)
            cycles = waves * (step_cycles * 8 * ceil(k / splits / 8) + fixed_cycles)
            best = min(best, cycles + _SPLIT_CYCLES * (splits > 1))
    return design.start_cycles + best


def _design(precision: Precision, card: Card) -> str:
    return card.architecture.matrix_unit if precision.unit == "tensor-cores" else "none"


def _alignment_bytes(matrix: TensorSpec) -> int:
    """Of the start of each row, or of each column where it is stored by columns."""
    steps = [step for step, n in zip(matrix.stride[-2:], matrix.shape[-2:], strict=True) if n > 1 and step > 1]
    return gcd(VECTOR_BYTES, *(step * matrix.item_bytes for step in steps))


def _suits_cublas(matrix: TensorSpec) -> bool:
    return 1 in (*matrix.stride[-2:], *matrix.shape[-2:]) and 0 not in matrix.stride[-2:]
