"""FlashAttention-2's two kernels, with what `flash_api.cpp` allocates for them."""

import math
from typing import Any, NamedTuple

import torch

from ....core.allocator.settings import round_up
from ...gpu.contents import known_values
from ...gpu.gpu import VirtualGpu
from ..launches import launch

_ALIGNMENT, _WIDEST_HEAD, _QUERY_BLOCK = 8, 256, 128


class Problem(NamedTuple):
    """A call, as the batch of equal lengths that has the same number of scores."""

    sequences: int
    queries: int
    keys: int
    is_causal: bool
    dropout_p: float
    is_deterministic: bool = False

    def within(self, window: Any) -> "Problem":
        left, right = window
        if left < 0 or 2 * left >= self.keys:
            return self
        width = left + (0 if self.is_causal else right if right >= 0 else self.keys // 2) + 1
        return self._replace(keys=min(self.keys, width), is_causal=False)


def typical_length(boundaries: torch.Tensor, tokens: int) -> int:
    """Of packed sequences. The work grows with the square of each length."""
    values, count = known_values(boundaries), max(len(boundaries) - 1, 1)
    if values is None:
        return math.ceil(tokens / count)
    return math.ceil(math.sqrt(sum(length**2 for length in values.diff().tolist()) / count))


def attend(gpu: VirtualGpu, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, problem: Problem) -> Any:
    """Gives the output and the log of each row's sum. The last two dimensions are heads and their width."""
    _refuse_as_the_package_does(gpu, q, k, v)
    width = q.shape[-1]
    if width % _ALIGNMENT:
        q, k, v = (torch.nn.functional.pad(each, (0, -width % _ALIGNMENT)) for each in (q, k, v))
    q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
    output, sums = _Attention.apply(gpu, problem, q, k, v)  # type: ignore[no-untyped-call]
    return output[..., :width] if width % _ALIGNMENT else output, sums


def _refuse_as_the_package_does(gpu: VirtualGpu, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    refusals = {
        "q must be on CUDA": not all(each.is_cuda for each in (q, k, v)),
        "FlashAttention only supports Ampere GPUs or newer.": gpu.card.capability < (8, 0),
        "FlashAttention only support fp16 and bf16 data type": q.dtype not in (torch.float16, torch.bfloat16),
        "query, key and value must have the same dtype": not q.dtype == k.dtype == v.dtype,
        f"FlashAttention forward only supports head dimension at most {_WIDEST_HEAD}": q.shape[-1] > _WIDEST_HEAD,
        "Number of heads in key/value must divide number of heads in query": q.shape[-2] % k.shape[-2] != 0,
    }
    if message := next((message for message, applies in refusals.items() if applies), None):
        raise RuntimeError(message)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gpu: VirtualGpu, problem: Problem, q: Any, k: Any, v: Any) -> Any:
        output = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        sums = torch.empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32, device=q.device)
        _record(gpu, "", problem, q, k, [output, sums], products=2)
        ctx.save_for_backward(q, k, v, output, sums)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        ctx.gpu, ctx.problem = gpu, problem
        return output, sums

    @staticmethod
    def backward(ctx: Any, gradient: Any, _: Any) -> Any:
        (q, k, v, *_), problem = ctx.saved_tensors, ctx.problem
        gradients = [torch.empty(each.shape, dtype=q.dtype, device=q.device) for each in (q, k, v)]
        heads, width = q.shape[-2:]
        rows = heads * (q.shape[:-2].numel() + _QUERY_BLOCK * problem.sequences * (q.dim() == 3))
        rows = rows if q.dim() == 3 else heads * problem.sequences * round_up(q.shape[1], _QUERY_BLOCK)
        # To be deterministic, it sums the query's gradient in several copies.
        copies = math.ceil(ctx.gpu.card.sm_count / (problem.sequences * heads)) if problem.is_deterministic else 1
        sizes = [4 * rows, 4 * rows * round_up(width, 32) * copies]
        sizes += [each.nbytes * heads // k.shape[-2] for each in (k, v) if heads != k.shape[-2]]
        context, memory = ctx.gpu.tracker.here(), ctx.gpu.memory
        held: list[int] = []
        try:
            held.extend(memory.reserve(size, context, "scratch") for size in sizes)
            _record(ctx.gpu, "_backward", problem, q, k, gradients, products=5)
        finally:
            for number in reversed(held):
                memory.release(number)
        return None, None, *gradients


def _record(gpu: VirtualGpu, suffix: str, problem: Problem, q: Any, k: Any, written: Any, *, products: int) -> None:
    """As torch's own copy of the same kernel, which the time model knows."""
    query, key = (
        torch.empty(problem.sequences, each.shape[-2], length, each.shape[-1], dtype=each.dtype, device="meta")
        for each, length in ((q, problem.queries), (k, problem.keys))
    )
    arguments = {"query": query, "key": key, "value": key, "is_causal": problem.is_causal and problem.queries > 1}
    launch(
        gpu,
        f"aten::_scaled_dot_product_flash_attention{suffix}",
        {**arguments, "dropout_p": problem.dropout_p},
        written,
        flops=2 * products * query.numel() * problem.keys,
        backend="flash",
    )
