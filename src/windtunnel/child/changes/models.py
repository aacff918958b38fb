"""Changes to a model, made just before its first call."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..observations.models import own_checkpointing, repeated_blocks
from .stage import Stage


def use_channels_last(stage: Stage) -> None:
    def convert(model: Any) -> None:
        ranks = {each.dim() for each in model.parameters()}
        if ranks & {4, 5}:
            layout = torch.channels_last_3d if 5 in ranks else torch.channels_last
            model.to(memory_format=layout)
            stage.applied("channels-last", f"{type(model).__name__}.to(memory_format={layout})")

    stage.new_model.subscribe(convert)


def checkpoint_blocks(stage: Stage) -> None:
    def convert(model: torch.nn.Module) -> None:
        # transformers must do it itself, since it has to turn off its cache of keys and values too.
        if not (found := own_checkpointing(model)):
            _checkpoint_each(stage, list(repeated_blocks(model)))
            return
        own, method = found
        if not any(getattr(each, "gradient_checkpointing", False) for each in own.modules()):
            getattr(own, method)({"use_reentrant": False})
            stage.applied("checkpointing", f"{type(own).__name__}.{method}()")

    stage.new_model.subscribe(convert)


def compile_models(stage: Stage) -> None:
    def convert(model: Any) -> None:
        if not any(each._compiled_call_impl or hasattr(each, "_orig_mod") for each in model.modules()):
            model.compile()
            stage.applied("compile", f"torch.compile({type(model).__name__})")

    stage.new_model.subscribe(convert)


def _checkpoint_each(stage: Stage, blocks: list[Any]) -> None:
    for block in blocks:
        block.forward = partial(_run_checkpointed, block.forward)
    for name, count in Counter(type(block).__name__ for block in blocks).items():
        stage.applied("checkpointing", f"a checkpoint around each {name} ({count} of them)")


def _run_checkpointed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
