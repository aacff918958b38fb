"""The arithmetic of a compiled `flex_attention`, which skips the blocks that its mask rules out."""

import torch

from ..gpu.contents import known_values

# Backward computes the scores again, and then four products where forward has two.
_BACKWARD_FACTOR = 2.5


def flex_flops(arguments: dict[str, torch.Tensor]) -> int:
    """`arguments` go by the names in Inductor's templates."""
    query = arguments["arg_Q"]
    key = arguments.get("arg_K", query)
    value = arguments.get("arg_V", key)
    dense = 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
    return int(dense * _density(arguments) * (_BACKWARD_FACTOR if "arg_DO" in arguments else 1))


def _density(arguments: dict[str, torch.Tensor]) -> float:
    """The share of blocks that are computed: all, where the mask's values are not known."""
    counts = [known_values(each) for name, each in arguments.items() if name.endswith("KV_NUM_BLKS") and each.numel()]
    if not counts or any(each is None for each in counts):
        return 1
    return min(sum(int(each.sum()) for each in counts if each is not None) / arguments["arg_KV_IDX"].numel(), 1)
