"""The direct test of a kernel: give it the same inputs many times."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...ending import leave
from .fingerprint import fingerprint, on_host, tensors_in
from .operators import Operator
from .probe import Probe

_TRIES = 20


def repeat_operator(probe: Probe, operator: Operator, args: Any, kwargs: dict[str, Any], shape: list[int]) -> None:
    """If an output of this shape varies, tell the parent by how much, and end the run."""

    def outputs() -> list[torch.Tensor]:
        copied_args, copied_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        result = operator.function(*copied_args, **copied_kwargs)
        produced = tensors_in(copied_args[0] if result is None else result)
        return [tensor for tensor in produced if list(tensor.shape) == shape]

    first = outputs()
    for _ in range(_TRIES if first else 0):
        for one, other in zip(first, outputs(), strict=True):
            if fingerprint(one)[0] != fingerprint(other)[0]:
                probe.note("variation", **_measure(on_host(one), on_host(other)))
                leave(probe.scratch)


def _measure(one: torch.Tensor, other: torch.Tensor) -> dict[str, float | int]:
    wide = torch.complex128 if one.is_complex() else torch.float64
    gaps = (one.to(wide) - other.to(wide)).abs().nan_to_num()
    largest = max(tensor.to(wide).abs().nan_to_num().max().item() for tensor in (one, other))
    return {
        "absolute": gaps.max().item(),
        "relative": gaps.max().item() / largest if largest else 0.0,
        "differing_values": int(gaps.count_nonzero()),
        "compared_values": one.numel(),
    }
