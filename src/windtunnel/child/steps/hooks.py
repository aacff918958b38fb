"""Wraps the places in torch where a module is called, an optimizer steps, backward runs and a batch is awaited."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from ...core.trace.entries import LoaderWait
from ..patches import Function, replace, wrap
from .finder import StepFinder


def install(finder: StepFinder) -> None:
    _watch_modules(finder)
    _watch_optimizers(finder)
    _watch_backward(finder)
    _watch_loaders(finder)


def _watch_modules(finder: StepFinder) -> None:
    """Not through global hooks, which take every module off its fast path and skip an exception's way out."""
    module_class: Any = torch.nn.Module
    gpu, call = finder.gpu, module_class._call_impl
    tracker, name_of = gpu.tracker, finder.modules.name

    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        position, launches = tracker.position, gpu.launches
        caller, phase = position.module, position.phase
        inner_phase: Any = "recompute" if phase == "backward" else phase
        result = tracker.call(name_of(module, caller), inner_phase, call, module, *args, **kwargs)
        if not caller and phase == "forward" and gpu.launches > launches:
            finder.after_model(module, result)
            finder.forward_ended(module)
        return result

    replace(module_class, "_call_impl", call_module)
    for name in ("__init__", "__setstate__"):
        _before(module_class, name, finder.modules.add)


def _watch_optimizers(finder: StepFinder) -> None:
    optimizer_class: Any = torch.optim.Optimizer
    tracker, add_hooks = finder.gpu.tracker, optimizer_class.profile_hook_step
    depth = 0

    def as_forward(value: Any) -> Any:
        return functools.partial(tracker.call, "", "forward", value) if callable(value) else value

    def watch(step: Callable[..., Any]) -> Callable[..., Any]:
        hooked = add_hooks(step)

        @functools.wraps(hooked)
        def watched(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            finder.update_begins(optimizer, is_outermost=not depth)
            if "closure" in kwargs:
                kwargs["closure"] = as_forward(kwargs["closure"])
            depth += 1
            try:
                result = tracker.call("", "optimizer", hooked, optimizer, *map(as_forward, args), **kwargs)
            finally:
                depth -= 1
            if not depth:  # A wrapper's step calls the step of the optimizer in it.
                finder.update_ended(optimizer)
            return result

        return watched

    replace(optimizer_class, "profile_hook_step", staticmethod(watch))
    _before(optimizer_class, "_patch_step_function", finder.optimizers.add)


def _watch_backward(finder: StepFinder) -> None:
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_and_mark(*args: Any, **kwargs: Any) -> Any:
        launches = finder.gpu.launches
        result = run(*args, **kwargs)
        if finder.gpu.tracker.position.phase in ("forward", "optimizer") and finder.gpu.launches > launches:
            finder.backward_ended()
        return result

    for owner in (autograd, autograd.graph):
        replace(owner, "_engine_run_backward", run_and_mark)


def _watch_loaders(finder: StepFinder) -> None:
    iterator_class: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    fetch = iterator_class.__next__

    def timed(iterator: Any) -> Any:
        started = time.perf_counter()
        batch = fetch(iterator)
        finder.gpu.trace.add(LoaderWait(finder.gpu.tracker.here(), time.perf_counter() - started))
        return batch

    replace(iterator_class, "__next__", timed)


def _before(owner: Any, name: str, action: Callable[[Any], None]) -> None:
    def act_first(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        action(self)
        return original(self, *args, **kwargs)

    wrap(owner, name, act_first)
