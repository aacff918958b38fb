"""Known values that a kernel asserts on. On a GPU the process is then lost."""

import torch

from ..contents import known_values
from ..operators import Named

_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")
ASSERTING = {
    "index", "_index_put_impl", "index_select", "index_add", "index_copy", "index_fill", "gather", "scatter",
    "scatter_add", "scatter_reduce", "nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy", *_BAGS,
}  # fmt: skip


def check_values(family: str, named: Named) -> None:
    for tensor, lowest, highest in _ranges(family, named):
        values = known_values(tensor)
        if values is not None and "ignore_index" in named:
            values = values[values != named["ignore_index"]]
        if values is None or not values.numel():
            continue
        for value in (each.item() for each in torch.aminmax(values)):
            if not lowest <= value <= highest:
                raise torch.AcceleratorError(
                    f"CUDA error: device-side assert triggered ({family}: {value} is not in {lowest} to {highest})"
                )


def _ranges(family: str, named: Named) -> list[tuple[torch.Tensor, int, int]]:
    if family in ("index", "_index_put_impl"):
        if any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in named["indices"]):
            return []
        pairs = zip(named["indices"], named["self"].shape, strict=False)
        return [(indices, -size, size - 1) for indices, size in pairs if indices is not None]
    if family == "binary_cross_entropy":
        return [(named["target"], 0, 1)]
    if family in _BAGS:
        return [(named["indices"], 0, len(named["weight"]) - 1)]
    if not named["self"].dim():
        return []
    if "target" in named:
        return [(named["target"], 0, named["self"].shape[min(1, named["self"].dim() - 1)] - 1)]
    size = named["self"].shape[named["dim"]]
    return [(named["index"], -size if family == "index_fill" else 0, size - 1)]
