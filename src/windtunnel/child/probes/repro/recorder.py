"""The dispatch mode that fingerprints what each operator produces."""

import os
import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ... import events
from ...frames import is_ours
from ...patches import Function, wrap
from .fingerprints import PLAIN, FingerprintLog, Inputs, ModuleTracker, Where, tensors_in
from .operators import Operator, describe, repeat_operator
from .probe import Probe
from .steps import Steps
from .torch_sources import Kernels, TorchGenerators, fill_with_garbage, watch_loaders

_TORCH = os.path.dirname(torch.__file__) + os.sep
# `from_numpy` on a memory-mapped data set must not read all of it.
_MAX_LIFTED_BYTES = 1 << 28
# Printing a tensor takes the mode off torch's stack, and torch 2.5 crashes if that was its last reference.
_entered: list[TorchDispatchMode] = []


def watch_torch(probe: Probe) -> None:
    modules = ModuleTracker()
    log = FingerprintLog(probe, modules)
    recorder = Recorder(probe, log)
    Steps(probe, log, modules)
    watch_loaders(probe, log)
    wrap(torch, "compile", partial(_note_compile, probe))
    if not probe.settings["fingerprints"]:
        return
    for name in ("tolist", "numpy", "__repr__"):
        wrap(torch.Tensor, name, partial(_read, log))
    events.save.before(lambda checkpoint, _: log.anchor("read", f"{checkpoint.library}.save", checkpoint.state))
    _entered.append(recorder)
    recorder.__enter__()  # type: ignore[no-untyped-call]


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, probe: Probe, log: FingerprintLog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._probe = probe
        self._log = log
        self._kernels = Kernels(probe)
        self._generators = TorchGenerators(probe)
        self._operators: dict[int, Operator] = {}
        self._to_repeat = probe.settings["repeat"]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off, and being told to skip us would cost a wrapper on every call.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind not in PLAIN for kind in types):
            return NotImplemented  # A subclass such as DTensor goes first, and we see what it does with its parts.
        kwargs = kwargs or {}
        operator = self._operators.get(id(func)) or self._operators.setdefault(id(func), describe(func))
        if not self._probe.name:
            return func(*args, **kwargs)
        if operator.role == "view":
            return self._view(operator, args, kwargs)
        if operator.role == "collective":
            result = func(*args, **kwargs)
            self._log.doubt(args)
            return result
        where = self._log.where()
        if operator.role == "resize":
            return self._resize(operator, args, kwargs, where)
        if operator.role == "read":
            self._log.write(_role_of_read(), "item", args[0], self._log.gather(args, Inputs(), where), where)
            return func(*args, **kwargs)
        return self._compute(operator, args, kwargs, where)

    def _view(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator.function(*args, **kwargs)
        self._log.note_node()
        # In inference mode `to` and `reshape` arrive whole, and may have made a copy.
        is_whole = torch.is_inference_mode_enabled() and type(result) in PLAIN and not operator.written
        if is_whole and not result.is_meta and self._log.is_known(args[0]) and not self._log.is_known(result):
            where = self._log.where()
            inputs = self._log.gather(args, Inputs(), where)
            self._log.write_output("compute", operator.name, result, inputs, where)
        return result

    def _resize(self, operator: Operator, args: Any, kwargs: dict[str, Any], where: Where) -> Any:
        """What a storage grows by is uninitialised."""
        held = args[0].untyped_storage().nbytes() // args[0].itemsize - args[0].storage_offset()
        result = operator.function(*args, **kwargs)
        if result.numel() > held and result.is_contiguous() and not result.is_meta:
            added = result.view(-1)[held:]
            fill_with_garbage(self._probe, added, where[0])
            self._log.write_output("empty", operator.name, added, Inputs(), where)
        return result

    def _compute(self, operator: Operator, args: Any, kwargs: dict[str, Any], where: Where) -> Any:
        role: str = operator.role
        inputs = Inputs()
        if operator.name == "aten.lift_fresh":
            if args[0].nbytes > _MAX_LIFTED_BYTES:
                return operator.function(*args, **kwargs)
            role = "input"
        else:
            self._log.gather(args[1:] if operator.ignores_first else args, inputs, where)
            if kwargs:
                read = [value for name, value in kwargs.items() if name not in operator.written]
                self._log.gather(read, inputs, where)
        if self._to_repeat and self._to_repeat[:4] == [operator.name, *where[0], where[2]]:
            repeat_operator(self._probe, operator, args, kwargs, self._to_repeat[4])
        result = self._kernels.run(operator, args, kwargs, where[0])
        if role == "random" and not operator.draws(args, kwargs):
            role = "compute"
        for tensor in _outputs(operator, result, args, kwargs):
            if type(tensor) not in PLAIN or tensor.is_meta:
                continue
            if role == "empty":
                fill_with_garbage(self._probe, tensor, where[0])
            elif role == "random":
                self._generators.note_draw(operator.argument("generator", args, kwargs), tensor, where[0])
            self._log.write_output(role, operator.name, tensor, inputs, where)
        return result


def _outputs(operator: Operator, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if type(result) in PLAIN and len(operator.written) < 2:
        return (result,)
    if operator.first_output_only:
        return list(tensors_in(result))[:1]
    # An in-place `_foreach` operator returns nothing.
    written = [operator.argument(name, args, kwargs) for name in operator.written]
    return {id(tensor): tensor for tensor in tensors_in([result, written])}.values()


def _role_of_read() -> str:
    """`read` where the script or a library takes a value out of a tensor, `peek` where torch does for itself."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_ours(file := frame.f_code.co_filename) or file == _TORCH + "_tensor.py"):
        frame = frame.f_back
    return "peek" if frame is None or frame.f_code.co_filename.startswith(_TORCH) else "read"


def _read(log: FingerprintLog, original: Function, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    result = original(tensor, *args, **options)
    log.anchor(_role_of_read(), original.__name__.strip("_"), tensor)
    return result


def _note_compile(probe: Probe, original: Function, *args: Any, **options: Any) -> Any:
    probe.note("compile")
    return original(*args, **options)
