"""Tells the virtual GPU which module and phase is running, and times the wait for each batch."""

import time
from functools import partial
from typing import Any

import torch

from ...core.trace.entries import LoaderWait
from .. import events
from ..events import Order
from ..patches import Function, wrap
from .finder import StepFinder


def install(finder: StepFinder) -> None:
    gpu, tracker, modules = finder.gpu, finder.gpu.tracker, finder.modules

    def make_module(original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        modules.add(module)
        return original(module, *args, **kwargs)

    def call_module(proceed: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        position = tracker.position
        phase: Any = "recompute" if position.phase == "backward" else position.phase
        return tracker.call(modules.name(module, position.module), phase, proceed, module, *args, **kwargs)

    def as_forward(value: Any) -> Any:
        return partial(tracker.call, "", "forward", value) if callable(value) else value

    def update(proceed: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        finder.stepped.add(optimizer)
        if "closure" in kwargs:
            kwargs["closure"] = as_forward(kwargs["closure"])
        return tracker.call("", "optimizer", proceed, optimizer, *map(as_forward, args), **kwargs)

    def wait_for_batch(proceed: Function, iterator: Any) -> Any:
        started = time.perf_counter()
        batch = proceed(iterator)
        gpu.trace.add(LoaderWait(tracker.here(), time.perf_counter() - started))
        return batch

    for name in ("__init__", "__setstate__"):
        wrap(torch.nn.Module, name, make_module)
    events.forward.around(call_module, Order.DEVICE)
    events.update.around(update, Order.DEVICE)
    events.batch.around(wait_for_batch, Order.DEVICE)
