"""The moments at which a change can act."""

import weakref
from typing import Any

import torch

from ...core.trace.notes import ChangeApplied
from ..events import Signal
from ..gpu.gpu import VirtualGpu
from ..patches import Function


class Stage:
    """A model is an outermost module with weights on the GPU. A loss module or a loader's transform is none."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self.gpu = gpu
        self.new_model: Signal[[torch.nn.Module]] = Signal()
        self.before_model: Signal[[torch.nn.Module]] = Signal()
        self.after_model: Signal[[]] = Signal()
        self._is_in_model = False
        self._met: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def applied(self, name: str, how: str) -> None:
        """Say that a change found something to act on. `how` completes "The rehearsal ran with"."""
        self.gpu.note(ChangeApplied(name, how))

    def call_module(self, proceed: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Of every module, since a model may be called from inside one without weights, such as a loss."""
        if self._is_in_model or not self._is_model(module):
            return proceed(module, *args, **kwargs)
        self._is_in_model, was_compiled = True, module._compiled_call_impl
        try:
            if id(module) not in self._met:
                self._met[id(module)] = module
                self.new_model.emit(module)
            self.before_model.emit(module)
            if module._compiled_call_impl is not was_compiled:  # torch has already chosen the eager way for this call.
                return module(*args, **kwargs)
            return proceed(module, *args, **kwargs)
        finally:
            self._is_in_model = False
            self.after_model.emit()

    def _is_model(self, module: torch.nn.Module) -> bool:
        is_forward = self.gpu.tracker.position.phase == "forward"
        return is_forward and any(each.device.type == "cuda" for each in module.parameters())
