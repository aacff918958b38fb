"""Kernels that may give other outputs for the same inputs."""

import contextlib
from typing import Any

import torch

from ....patches import replace, wrap
from ..callers import Place
from ..operators import Operator
from ..probe import Probe

_INDEXED_WRITES = {"aten.index_put", "aten.index_put_", "aten._index_put_impl_"}
_PARALLEL_FROM_VALUES = 32768  # at::internal::GRAIN_SIZE


class Kernels:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._is_pinned = probe.is_pinned("kernel")
        self._refused: set[str] = set()
        if self._is_pinned:
            _force_determinism(fill=probe.settings["recipe"], warn_only=probe.settings["warn_only"])
        if probe.is_pinned("cpu-threads"):
            torch.set_num_threads(1)
            wrap(torch, "set_num_threads", lambda *_: None)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
        if operator.name in _INDEXED_WRITES and _adds_in_parallel(operator, args, kwargs):
            self._probe.meet("kernel", place)
            args = _second_half_first(*args) if self._probe.variant % 2 else args
        try:
            return operator.function(*args, **kwargs)
        except RuntimeError as error:
            if not self._is_pinned or "does not have a deterministic implementation" not in str(error):
                raise
        if operator.name not in self._refused:
            self._refused.add(operator.name)
            self._probe.note("refusal", operator=operator.name, file=place[0], line=place[1])
        # Only for this call: `warn_only` throughout would leave attention non-deterministic.
        with contextlib.ExitStack() as afterwards:
            torch._C._set_deterministic_algorithms(False)
            afterwards.callback(torch._C._set_deterministic_algorithms, True)
            return operator.function(*args, **kwargs)


def _adds_in_parallel(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """On the CPU, threads add into repeated indices in whatever order they arrive."""
    values = operator.argument("values", args, kwargs)
    is_large = values.is_cpu and values.dtype is torch.float32 and values.numel() >= _PARALLEL_FROM_VALUES
    is_racing = torch.get_num_threads() > 1 and not torch.are_deterministic_algorithms_enabled()
    return bool(is_large and is_racing and operator.argument("accumulate", args, kwargs))


def _second_half_first(target: torch.Tensor, indices: list[Any], values: torch.Tensor, *rest: Any) -> Any:
    """As if the last thread had arrived first. On a busy machine they come in the same order run after run."""
    if all(index is not None and index.dtype is torch.int64 and index.shape == indices[0].shape for index in indices):
        is_row_by_row = indices[0].dim() and values.shape == (*indices[0].shape, *target.shape[len(indices) :])
        if is_row_by_row:
            values, *indices = (tensor.roll(len(tensor) // 2, 0) for tensor in (values, *indices))
    return target, indices, values, *rest


def _force_determinism(*, fill: bool, warn_only: bool) -> None:
    """And keep it so, though the script or its framework set these switches too."""
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    torch._C._set_deterministic_fill_uninitialized_memory(fill)
    for name in ("use_deterministic_algorithms", "set_deterministic_debug_mode"):
        wrap(torch, name, lambda *_, **__: None)
    for name, value in (("benchmark", False), ("deterministic", True)):
        setattr(torch.backends.cudnn, name, value)
        replace(vars(type(torch.backends.cudnn))[name], "setter", lambda _: None)
