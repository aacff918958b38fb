"""Stands for `flash_attn.flash_attn_interface`. Libraries inspect these signatures, so they keep every name."""

from typing import Any

from ...gpu.contents import known_values
from ...gpu.gpu import VirtualGpu
from .kernels import Problem, attend, typical_length

NO_WINDOW = (-1, -1)


class Interface:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def flash_attn_func(
        self, q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
        window_size: Any = NO_WINDOW, softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False,
        return_attn_probs: bool = False,
    ) -> Any:  # fmt: skip
        problem = Problem(*q.shape[:2], k.shape[1], causal, dropout_p, deterministic)  # type: ignore[call-arg]
        output, sums = attend(self._gpu, q, k, v, problem.within(window_size))
        return (output, sums, None) if return_attn_probs else output

    def flash_attn_varlen_func(
        self, q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any,
        dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False, window_size: Any = NO_WINDOW,
        softcap: float = 0.0, alibi_slopes: Any = None, deterministic: bool = False, return_attn_probs: bool = False,
        block_table: Any = None,
    ) -> Any:  # fmt: skip
        lengths = typical_length(cu_seqlens_q, len(q)), typical_length(cu_seqlens_k, k.shape[:-2].numel())
        problem = Problem(len(cu_seqlens_q) - 1, *lengths, causal, dropout_p, deterministic)
        output, sums = attend(self._gpu, q, k, v, problem.within(window_size))
        return (output, sums, None) if return_attn_probs else output

    def flash_attn_with_kvcache(
        self, q: Any, k_cache: Any, v_cache: Any, k: Any = None, v: Any = None, rotary_cos: Any = None,
        rotary_sin: Any = None, cache_seqlens: Any = None, cache_batch_idx: Any = None, cache_leftpad: Any = None,
        block_table: Any = None, softmax_scale: Any = None, causal: bool = False, window_size: Any = NO_WINDOW,
        softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Any = None, num_splits: int = 0,
        return_softmax_lse: bool = False,
    ) -> Any:  # fmt: skip
        keys = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        filled = known_values(cache_seqlens) if hasattr(cache_seqlens, "shape") else cache_seqlens
        if filled is not None:
            keys = (filled if isinstance(filled, int) else int(filled.max())) + (0 if k is None else k.shape[1])
        problem = Problem(q.shape[0], q.shape[1], keys, causal, 0.0)
        output, sums = attend(self._gpu, q, k_cache, v_cache, problem.within(window_size))
        return (output, sums) if return_softmax_lse else output

    def flash_attn_qkvpacked_func(self, qkv: Any, *args: Any, **options: Any) -> Any:
        return self.flash_attn_func(*qkv.unbind(2), *args, **options)

    def flash_attn_kvpacked_func(self, q: Any, kv: Any, *args: Any, **options: Any) -> Any:
        return self.flash_attn_func(q, *kv.unbind(2), *args, **options)

    def flash_attn_varlen_qkvpacked_func(
        self, qkv: Any, cu_seqlens: Any, max_seqlen: Any, *args: Any, **options: Any
    ) -> Any:
        q, k, v = qkv.unbind(1)
        return self.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)

    def flash_attn_varlen_kvpacked_func(self, q: Any, kv: Any, *args: Any, **options: Any) -> Any:
        return self.flash_attn_varlen_func(q, *kv.unbind(1), *args, **options)
