"""How the script uses torch: where it makes its optimizers and loaders, and which switches it sets."""

import sys
import weakref
from functools import partial
from typing import Any

import torch

from ...core.trace.notes import Determinism, LoaderStarted, OptimizerMade, SharedGenerator, Usage
from ...core.trace.shared import Frame
from ..gpu.operators import tensors_in
from ..patches import Function, wrap
from ..steps.finder import StepFinder
from . import seeding
from .models import ModelWatcher
from .observer import Observer, is_called_by_user, stack_here
from .trainers import watch_trainers

FUSABLE = ("Adam", "AdamW", "SGD")
"""The optimizers of torch's that have a fused kernel for CUDA."""


def watch(observer: Observer, finder: StepFinder) -> None:
    finder.steps.marked.subscribe(ModelWatcher(observer, finder.modules).after_call)
    watch_trainers(observer)
    seeding.watch_torch(observer, torch)
    wrap(torch.optim.Optimizer, "__init__", partial(_make_optimizer, observer))
    wrap(torch.backends.cuda, "sdp_kernel", partial(_choose_attention, observer), required=False)
    _watch_loaders(observer)
    _watch_benchmark(observer)
    observer.at_end.append(partial(_note_determinism, observer))


def _make_optimizer(observer: Observer, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    kind, options = type(optimizer), optimizer.defaults
    if kind.__module__.startswith("torch.optim") and kind.__name__ in FUSABLE:
        are_floats = all(each.is_floating_point() for each in tensors_in(optimizer.param_groups))
        is_fusable = are_floats and not options.get("fused") and not options.get("differentiable")
        observer.note(OptimizerMade(kind.__name__, is_fusable))


def _choose_attention(observer: Observer, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if is_called_by_user():
        observer.note(Usage("sdp-kernel"))
    return original(*args, **kwargs)


def _watch_loaders(observer: Observer) -> None:
    made_at: weakref.WeakKeyDictionary[object, Frame | None] = weakref.WeakKeyDictionary()

    def make(original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        made_at[loader] = stack_here()

    def iterate(original: Function, loader: Any) -> Any:
        size = getattr(loader.batch_sampler, "batch_size", None)
        is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        # Either number may be NumPy's, which JSON refuses.
        sizes = int(loader.num_workers), None if size is None else int(size)
        observer.note(LoaderStarted(*sizes, is_iterable, made_at.get(loader)))
        if loader.num_workers > 1 and loader.worker_init_fn is None and (name := _generator_of(loader.dataset)):
            observer.note(SharedGenerator(name, made_at.get(loader)))
        return original(loader)

    wrap(torch.utils.data.DataLoader, "__init__", make)
    wrap(torch.utils.data.DataLoader, "__iter__", iterate)


def _generator_of(dataset: object) -> str | None:
    """The attribute that holds a generator of the data set's own, if its items are drawn with it as it stands."""
    numpy_random = sys.modules.get("numpy.random")
    kinds = (
        sys.modules["random"].Random,
        *((numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()),
    )
    # An iterable data set may mean its workers to agree, so that they can split one shuffled order.
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    used = code.co_names if code and "get_worker_info" not in code.co_names else ()
    return next((name for name in used if isinstance(getattr(dataset, "__dict__", {}).get(name), kinds)), None)


def _watch_benchmark(observer: Observer) -> None:
    def set_benchmark(original: Function, is_on: bool) -> None:
        original(is_on)
        if is_on:
            observer.note(Usage("cudnn-benchmark"))

    wrap(vars(type(torch.backends.cudnn))["benchmark"], "setter", set_benchmark)


def _note_determinism(observer: Observer) -> None:
    if torch.are_deterministic_algorithms_enabled():
        observer.note(Determinism("warn-only" if torch.is_deterministic_algorithms_warn_only_enabled() else "strict"))
    elif torch.backends.cudnn.deterministic:
        observer.note(Determinism("cudnn"))
