"""The places where torch does something for every rank, each of which would make a rehearsal's cost grow with them.

They are replaced only in large groups, by functions that give this rank the same. Tried on torch 2.13 and 2.14.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..imports import when_imported
from ..patches import Function, replace, wrap

MOST_RANKS_WALKED = 64


def install() -> None:
    wrap(torch.distributed, "_verify_params_across_processes", _verify_parameters)
    fsdp, patch = "torch.distributed.fsdp", partial(wrap, required=False)
    when_imported(f"{fsdp}._fully_shard._fsdp_param", lambda module: patch(module, "_chunk_with_empty", _chunk_lazily))
    when_imported(f"{fsdp}._runtime_utils", lambda module: patch(module, "_get_reduce_scatter_tensors", _pad_gradient))
    when_imported(f"{fsdp}._flat_param", _shorten_sharding)


class Chunks(Sequence[torch.Tensor]):
    """`torch.chunk`, filled up with empty tensors. Each is made when it is asked for."""

    def __init__(self, tensor: torch.Tensor, count: int, dim: int = 0) -> None:
        self._tensor, self._count, self._dim = tensor, count, dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        length = self._tensor.size(self._dim)
        each = -(-length // self._count)
        start = range(self._count)[index] * each
        if length and start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(each, length - start))


def _verify_parameters(original: Function, group: Any, *args: Any) -> None:
    """DDP checks that all ranks have the same model, which mirrors do."""
    if group.size() <= MOST_RANKS_WALKED:
        original(group, *args)


def _chunk_lazily(original: Function, tensor: torch.Tensor, count: int, dim: int) -> Any:
    return original(tensor, count, dim) if count <= MOST_RANKS_WALKED else Chunks(tensor, count, dim)


def _pad_gradient(original: Function, state: Any, gradient: torch.Tensor) -> Any:
    if state.world_size <= MOST_RANKS_WALKED:
        return original(state, gradient)
    shard = Chunks(gradient, state.world_size)[0]
    missing = state.world_size * shard.numel() - gradient.numel()
    return torch.nn.functional.pad(gradient, [0, missing]) if missing else gradient, torch.empty_like(shard)


def _shorten_sharding(module: Any) -> None:
    original = module.FlatParamHandle._get_unpadded_shard

    def shard_and_padding(tensor: torch.Tensor, rank: int, world_size: int) -> Any:
        if world_size <= MOST_RANKS_WALKED:
            return original(tensor, rank, world_size)
        chunks = Chunks(original(tensor, 0, 1)[0], world_size)
        return chunks[rank], chunks[0].numel() - chunks[rank].numel()

    replace(module, "FlatParamHandle._get_unpadded_shard", staticmethod(shard_and_padding))
