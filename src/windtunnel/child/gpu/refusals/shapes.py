"""Shapes that a kernel refuses."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..contents import known_values
from ..operators import Named, Operator, tensors_in


def check_shapes(operator: Operator, named: Named) -> None:
    if operator.is_pointwise and operator.written == ["self"]:
        _check_in_place(named["self"], list(tensors_in(named)))
    elif operator.name.startswith("_foreach_") and operator.written == ["self"]:
        lists = [each for each in named.values() if isinstance(each, list)]
        if len({len(each) for each in lists}) > 1:
            raise RuntimeError("Tensor lists must have the same number of tensors")
        for target, *others in zip(*lists, strict=True):
            if any(getattr(each, "shape", target.shape) != target.shape for each in others):
                _check_in_place(target, [target, *tensors_in(others)])
    elif (rule := _RULES.get(operator.family)) and (fault := rule(SimpleNamespace(**named))):
        raise RuntimeError(fault)


def _check_in_place(target: torch.Tensor, operands: list[torch.Tensor]) -> None:
    if (shape := broadcast(operands)) != target.shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}")
    if any(step == 0 and n > 1 for n, step in zip(shape, target.stride(), strict=True)) and target.numel():
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location."
        )


def broadcast(tensors: list[torch.Tensor]) -> torch.Size:
    """Not `torch.broadcast_shapes`, which imports SymPy."""
    shapes = {each.shape for each in tensors}
    if len(shapes) == 1:
        return shapes.pop()
    return torch.broadcast_tensors(*(torch.empty(each, device="meta") for each in shapes))[0].shape  # type: ignore[no-any-return]


def _index_put(a: Any) -> str | None:
    if any(each is not None and known_values(each) is None for each in a.indices):
        return None  # Their number may be a guess, as that of an unknown mask's places is.
    places = torch.ops.aten.index(_meta(a.self), [each if each is None else _meta(each) for each in a.indices])
    pairs = zip(reversed(a.values.shape), reversed(places.shape), strict=False)
    if a.values.dim() <= places.dim() and all(given in (1, wanted) for given, wanted in pairs):
        return None
    return (
        f"shape mismatch: value tensor of shape {list(a.values.shape)} cannot be broadcast to "
        f"indexing result of shape {list(places.shape)}"
    )


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _convolution(a: Any) -> str | None:
    wanted = a.weight.shape[0] if a.transposed else a.weight.shape[1] * a.groups
    if a.input.dim() != a.weight.dim() or a.input.shape[1] == wanted:
        return None
    return (
        f"Given groups={a.groups}, weight of size {list(a.weight.shape)}, expected input{list(a.input.shape)} "
        f"to have {wanted} channels, but got {a.input.shape[1]} channels instead"
    )


def _multinomial(a: Any) -> str | None:
    if a.self.dim() and not a.replacement and a.num_samples > a.self.shape[-1]:
        return "cannot sample n_sample > prob_dist.size(-1) samples without replacement"
    return None


def _extreme(a: Any) -> str | None:
    if not a.self.numel() and not hasattr(a, "dim") and not hasattr(a, "other"):
        return "Expected reduction dim to be specified for input.numel() == 0."
    return None


_RULES: dict[str, Callable[[Any], str | None]] = {
    "_index_put_impl": _index_put,
    "convolution": _convolution,
    "multinomial": _multinomial,
    "max": _extreme,
    "min": _extreme,
    "index_select": lambda a: "Index is supposed to be an empty tensor or a vector" if a.index.dim() > 1 else None,
    "_cudnn_rnn_backward": lambda a: None if a.train else "cudnn RNN backward can only be called in training mode",
}
