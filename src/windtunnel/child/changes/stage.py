"""The moments at which a change can act."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...core.trace.notes import ChangeApplied
from ..gpu.gpu import VirtualGpu


class Stage:
    """A model is an outermost module with weights on the GPU. A loss module or a loader's transform is none."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self.gpu = gpu
        self.on_new_model: list[Callable[[torch.nn.Module], None]] = []
        self.before_forward: list[Callable[[torch.nn.Module], None]] = []
        self.after_forward: list[Callable[[], None]] = []
        self._met: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def applied(self, name: str, how: str) -> None:
        """Say that a change found something to act on. `how` completes "The rehearsal ran with"."""
        self.gpu.note(ChangeApplied(name, how))

    def watch_models(self) -> None:
        module_class: Any = torch.nn.Module
        call = module_class.__call__

        def call_model(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_model(module):
                return call(module, *args, **kwargs)
            # The layers inside are called as ever, so that a compiler never has to trace this function.
            module_class.__call__ = call
            try:
                self._begin(module)
                return call(module, *args, **kwargs)
            finally:
                module_class.__call__ = call_model
                for action in self.after_forward:
                    action()

        module_class.__call__ = call_model

    def _is_model(self, module: torch.nn.Module) -> bool:
        is_forward = self.gpu.tracker.position.phase == "forward"
        return is_forward and any(each.device.type == "cuda" for each in module.parameters())

    def _begin(self, model: torch.nn.Module) -> None:
        if id(model) not in self._met:
            self._met[id(model)] = model
            for prepare in self.on_new_model:
                prepare(model)
        for action in self.before_forward:
            action(model)
