"""What does not change about an operator, and which operators have a kernel of their own on CUDA."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import torch
import torchgen

Named = dict[str, Any]

_CUDA_KERNEL = re.compile(r"^    (?:\w+, )*CUDA[:,]|^  structured_delegate:|^  ufunc_inner_loop:", re.MULTILINE)
_OVERWRITE_SELF = {
    "bernoulli_", "cauchy_", "copy_", "exponential_", "fill_", "geometric_", "log_normal_", "normal_", "random_",
    "uniform_", "zero_",
}  # fmt: skip


class Operator:
    def __init__(self, op: Any) -> None:
        self.op = op
        self.name: str = op._schema.name.partition("::")[2]
        """Without its overload: `add_`."""
        self.family = self.name if self.name.endswith("__") else self.name.removesuffix("_")
        """The same in place or not: `add`. Rules are looked up by this."""
        self.is_pointwise = torch.Tag.pointwise in op.tags
        arguments = op._schema.arguments
        self._names = [argument.name for argument in arguments]
        self._defaults = {each.name: each.default_value if each.has_default_value() else None for each in arguments}
        self._tensor_positions = {n for n, each in enumerate(arguments) if isinstance(each.type, torch.TensorType)}
        writes = [each for each in arguments if each.alias_info and each.alias_info.is_write]
        self.written: list[str] = [each.name for each in writes]
        self.outs: list[str] = [each.name for each in writes if each.is_out]
        self.overwritten = ["self"] if self.name in _OVERWRITE_SELF else self.outs
        """The arguments that are written without being read."""
        self.returned: list[str | None] = [_aliased(result, writes) for result in op._schema.returns]
        """For each result, the argument that it is, or None for a new one."""

    @staticmethod
    @functools.cache
    def of(op: Any) -> "Operator":
        return Operator(op)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call it on host or meta tensors."""
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            # The 5 of `x % 5` reaches a kernel as a number, in a place where Python may pass only a tensor.
            device = next((each.device for each in tensors_in(args)), "cpu")
            args = tuple(
                torch.tensor(each, device=device)
                if position in self._tensor_positions and isinstance(each, Number)
                else each
                for position, each in enumerate(args)
            )
        return self.op(*args, **kwargs)

    def written_in(self, named: Named) -> list[torch.Tensor]:
        return list(tensors_in([named[name] for name in self.written]))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
        """All arguments by name."""
        return {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}

    def unbind(self, named: Named) -> tuple[tuple[Any, ...], dict[str, Any]]:
        by_name = {each.name: named[each.name] for each in self.op._schema.arguments if each.kwarg_only}
        return tuple(named[name] for name in self._names if name not in by_name), by_name


def _aliased(result: Any, writes: list[Any]) -> str | None:
    names = result.alias_info.before_set if result.alias_info else None
    return next((each.name for each in writes if each.alias_info.before_set == names), None)


def cuda_operator_names() -> Iterator[str]:
    """From the table that torch's own kernels are generated from, which every build ships."""
    table = os.path.join(torchgen.__path__[0], "packaged", "ATen", "native", "native_functions.yaml")
    with open(table, encoding="utf-8") as file:
        entries = file.read().split("\n- func: ")[1:]
    return (entry.partition("(")[0].strip() for entry in entries if _CUDA_KERNEL.search(entry))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, device: str | None = None) -> Any:
    """The arguments or results with each tensor replaced, and each device too if one is given."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, each, device) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {name: map_tensors(function, each, device) for name, each in value.items()}
    return torch.device(device) if device and isinstance(value, torch.device) else value
