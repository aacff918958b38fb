"""What an operator's schema says about it, and the direct test of its kernel."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only

from ...ending import leave
from .fingerprints import fingerprint, on_host, tensors_in
from .probe import Probe

Role = Literal["compute", "random", "empty", "view", "resize", "read", "collective"]

_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_READS = {"_local_scalar_dense", "item", "is_nonzero"}
_NO_VALUES = {"_unsafe_view", "set_", "record_stream", "is_pinned"}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional"}
# Their further outputs are workspaces and padding, which the kernel leaves partly unwritten.
_WITH_SCRATCH_OUTPUTS = ("attention", "rnn", "batch_norm", "ctc_loss", "embedding_bag")
_SWITCHES_FOR_CHANCE = ("dropout_p", "dropout", "train", "training")


@dataclass(frozen=True, slots=True)
class Operator:
    function: Any
    name: str
    role: Role
    positions: dict[str, int]
    written: tuple[str, ...] = ()
    """The arguments that it changes."""
    ignores_first: bool = False
    """Whether it takes only the shape of its first argument, or overwrites it."""
    first_output_only: bool = False

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name)

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call uses random numbers. Attention and RNNs are marked as random even without dropout."""
        return all(self.argument(name, args, kwargs) for name in _SWITCHES_FOR_CHANCE if name in self.positions)


def describe(function: Any) -> Operator:
    schema = getattr(function, "_schema", None)
    if schema is None:  # A higher-order operator.
        return Operator(function, function.name(), "compute", {})
    namespace, _, base = schema.name.partition("::")
    role = _role(function, namespace, base)
    written = tuple(entry.name for entry in schema.arguments if entry.alias_info and entry.alias_info.is_write)
    shape_only = base.endswith("_like") or base.startswith("new_")
    return Operator(
        function,
        f"{namespace}.{base}",
        role,
        {entry.name: position for position, entry in enumerate(schema.arguments)},
        written,
        ignores_first=shape_only or base in _OVERWRITES or (role == "random" and written[:1] == ("self",)),
        first_output_only="backward" not in base and any(word in base for word in _WITH_SCRATCH_OUTPUTS),
    )


def _role(function: Any, namespace: str, base: str) -> Role:
    if namespace in _COLLECTIVES:
        return "collective"
    if base in _EMPTY:
        return "empty"
    if base in ("resize_", "resize_as_"):
        return "resize"
    if base in _READS:
        return "read"
    # `lift_fresh` calls itself a view, but is how values from Python and NumPy come in.
    is_view = (function.is_view and base != "lift_fresh") or torch.Tag.inplace_view in function.tags
    if is_view or base in _NO_VALUES or namespace == "profiler":
        return "view"
    return "random" if torch.Tag.nondeterministic_seeded in function.tags else "compute"


# The direct test of a kernel: give it the same inputs many times.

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
