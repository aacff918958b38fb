"""Records what the script's loaders, schedulers and training library know of the job's length."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.optim import lr_scheduler

from ..core.trace.file import TraceWriter
from ..core.trace.length import Batch, PlannedSteps, Schedule
from . import events
from .events import Order
from .imports import when_imported
from .patches import wrap

Original = Callable[..., Any]
_UPDATES_WATCHED = 256


def install(trace: TraceWriter) -> None:
    _watch_loaders(trace)
    _watch_schedulers(trace)
    when_imported("transformers.trainer_callback", partial(_watch_trainer, trace))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loops.fit_loop", partial(_watch_lightning, trace))


def _watch_loaders(trace: TraceWriter) -> None:
    numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    batches: weakref.WeakKeyDictionary[Any, Batch] = weakref.WeakKeyDictionary()
    counter = itertools.count()

    def begin(original: Original, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        batches[iterator] = Batch(numbers.setdefault(loader, next(counter)), _length_of(loader))

    def record(iterator: Any, _: object) -> None:
        if entry := batches.get(iterator):
            trace.add(entry)

    wrap(torch.utils.data.dataloader, "_BaseDataLoaderIter.__init__", begin)
    events.batch.after(record)


def _length_of(loader: Any) -> int | None:
    # A loader that has been asked warns once an iterable data set gives more than it said.
    asked = loader._IterableDataset_len_called
    try:
        return len(loader)
    except Exception:
        return None
    finally:
        loader._IterableDataset_len_called = asked


def _watch_schedulers(trace: TraceWriter) -> None:
    made: list[weakref.ref[Any]] = []
    updates = itertools.count()

    def create(original: Original, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        made.append(weakref.ref(scheduler))

    def update(proceed: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Not only the outermost, since a scheduler may be given the optimizer inside a wrapper."""
        result = proceed(optimizer, *args, **kwargs)
        if made and next(updates) < _UPDATES_WATCHED:
            record(optimizer)
        return result

    def record(optimizer: Any) -> None:
        live = [each for reference in made if (each := reference()) is not None and each.optimizer is optimizer]
        parts = [part for each in live if isinstance(each, lr_scheduler.SequentialLR) for part in each._schedulers]
        for scheduler in live:
            if scheduler not in parts and (length := _end_of(scheduler)):
                trace.add(Schedule(type(scheduler).__name__, length, int(scheduler.last_epoch)))

    for name in ("LRScheduler", "SequentialLR"):
        wrap(lr_scheduler, f"{name}.__init__", create)
    events.update.around(update, Order.WATCH)


def _end_of(scheduler: Any) -> int | None:
    """Only of schedules that run down to an end. A warm-up or a cycle says nothing of the job's length."""
    with contextlib.suppress(AttributeError, TypeError, ValueError, OverflowError):
        if isinstance(scheduler, lr_scheduler.SequentialLR):
            last = _end_of(scheduler._schedulers[-1])
            return last and int(scheduler._milestones[-1]) + last
        if isinstance(scheduler, lr_scheduler.OneCycleLR):
            return int(scheduler.total_steps)
        if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
            return int(scheduler.T_max)
        if isinstance(scheduler, lr_scheduler.LinearLR):
            return int(scheduler.total_iters) if scheduler.end_factor < scheduler.start_factor else None
        if isinstance(scheduler, lr_scheduler.PolynomialLR):
            return int(scheduler.total_iters)
        # transformers binds the count with `partial`, and diffusers in a closure.
        rule = scheduler.lr_lambdas[0]
        bound = rule.keywords if isinstance(rule, partial) else inspect.getclosurevars(rule).nonlocals
        return int(bound.get("num_training_steps") or 0) or None
    return None


def _watch_trainer(trace: TraceWriter, callbacks: ModuleType) -> None:
    def begin(original: Original, handler: Any, args: Any, state: Any, *rest: Any, **named: Any) -> Any:
        trace.add(PlannedSteps("Trainer", int(state.max_steps - state.global_step)))
        return original(handler, args, state, *rest, **named)

    wrap(callbacks, "CallbackHandler.on_train_begin", begin)


def _watch_lightning(trace: TraceWriter, fit_loop: ModuleType) -> None:
    def begin(original: Original, loop: Any) -> Any:
        result = original(loop)
        trainer = loop.trainer
        # Without an end it gives infinity or -1, and with `max_time` alone it plans for no number of epochs.
        with contextlib.suppress(OverflowError):
            trace.add(PlannedSteps("Lightning", int(trainer.estimated_stepping_batches - trainer.global_step)))
        return result

    wrap(fit_loop, "_FitLoop.on_run_start", begin, required=False)
