"""What a model's structure allows: which blocks can be checkpointed, and which of its library's settings it takes."""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from ...core.trace.entries import StepEnds
from ...core.trace.notes import GraphBuilt, Note, OwnCheckpointing, OwnSdpa, RepeatedBlock, Usage
from ..gpu.operators import tensors_in
from ..steps.modules import Modules
from .observer import Observer, stack_here

# transformers 5 has renamed it, and deprecates the older name.
_ENABLERS = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


class ModelWatcher:
    def __init__(self, observer: Observer, modules: Modules) -> None:
        self._observer, self._modules = observer, modules
        self._met: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def after_call(self, mark: StepEnds, model: Any, result: Any) -> None:
        if (
            mark.kind != "forward"
            or not torch.is_grad_enabled()
            or not any(each.grad_fn for each in tensors_in(result))
        ):
            return
        self._observer.note(GraphBuilt(bool(model.training)))
        if id(model) not in self._met:
            self._met[id(model)] = model
            stack = stack_here()
            for note in self._describe(model):
                self._observer.note(note._replace(stack=stack))

    def _describe(self, model: torch.nn.Module) -> Iterator[Note]:
        for block in repeated_blocks(model):
            yield RepeatedBlock(type(block).__name__, self._modules.name(block, ""))
        if own := own_checkpointing(model):
            yield OwnCheckpointing(own[1])
        for module in model.modules():
            if getattr(type(module), "_supports_sdpa", None):
                yield OwnSdpa(type(module).__module__)
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse:
                yield Usage("sparse-gradients")


def own_checkpointing(model: torch.nn.Module) -> tuple[Any, str] | None:
    """A transformers model inside it that can checkpoint itself, and the name of the method that makes it."""
    able = (each for each in model.modules() if getattr(each, "supports_gradient_checkpointing", False))
    return next(((each, name) for each in able for name in _ENABLERS if hasattr(each, name)), None)


def repeated_blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The outermost modules that have layers of their own, and a twin in the same list."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential | torch.nn.ModuleDict)
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        has_layers = any(True for layer in child.children() for _ in layer.parameters())
        if is_list and kinds[type(child)] > 1 and has_layers and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from repeated_blocks(child)
