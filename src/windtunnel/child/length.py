"""Records what the script's loaders and schedulers know of the job's length."""

import contextlib
import inspect
import itertools
import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler

from ..core.trace.entries import Batch, Schedule
from ..core.trace.file import TraceWriter
from . import events
from .events import Order
from .patches import Function, wrap

_UPDATES_WATCHED = 256


def install(trace: TraceWriter) -> None:
    _watch_loaders(trace)
    _watch_schedulers(trace)


def _watch_loaders(trace: TraceWriter) -> None:
    numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    batches: weakref.WeakKeyDictionary[Any, Batch] = weakref.WeakKeyDictionary()
    counter = itertools.count()

    def begin(original: Function, iterator: Any, loader: Any) -> None:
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

    def create(original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        made.append(weakref.ref(scheduler))

    def update(proceed: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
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
