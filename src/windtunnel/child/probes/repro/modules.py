"""Which module is running, by the name that the user knows."""

import threading
import weakref
from typing import Any

import torch

from ... import events
from ...events import Order
from ...patches import Function

Module = torch.nn.Module


def is_watched() -> bool:
    """Other threads come in no fixed order, and TorchScript's tracer would take our operations for the model's."""
    return threading.current_thread() is threading.main_thread() and not torch._C._is_tracing()


class ModuleTracker:
    """The names of the modules, and of the one that is running."""

    def __init__(self) -> None:
        self.current: str | None = None
        self.outermost: list[weakref.ref[Module]] = []
        self._names: dict[int, str] = {}
        events.forward.around(self._call, Order.WATCH)

    def _call(self, original: Function, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_watched():
            return original(module, *args, **kwargs)
        outer = self.current
        self.current = self._names.get(id(module)) or self._name(module, outer)
        try:
            return original(module, *args, **kwargs)
        finally:
            self.current = outer

    def _name(self, module: Module, outer: str | None) -> str:
        is_wrapper = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        model: Any = module.module if is_wrapper else module
        for name, part in (("", module), *model.named_modules()):
            if id(part) not in self._names:
                weakref.finalize(part, self._names.pop, id(part), None)
            self._names[id(part)] = ".".join(filter(None, (outer, type(model).__name__, name)))
        if outer is None:
            self.outermost = [*(known for known in self.outermost if known() is not None), weakref.ref(model)]
        return self._names[id(module)]

    def parameters(self) -> dict[int, tuple[str, torch.Tensor]]:
        """Those of the models that have run, with their names, by identity."""
        models = [model for known in self.outermost if (model := known()) is not None]
        return {
            id(parameter): (f"{type(model).__name__}.{name}", parameter)
            for model in models
            for name, parameter in model.named_parameters()
        }
