"""A library that runs the training loop, so that advice can be given as its settings."""

from types import ModuleType
from typing import Any

from ...core.trace.notes import TrainerStarted
from ...core.trace.shared import Frame
from ..imports import when_imported
from ..patches import Function, wrap
from .observer import Observer, stack_here


def watch_trainers(observer: Observer) -> None:
    trainers = _Trainers(observer)
    when_imported("transformers.training_args", trainers.watch_arguments)
    when_imported("transformers.trainer_callback", trainers.watch_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loops.fit_loop", trainers.watch_lightning)


class _Trainers:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._made_at: dict[int, Frame | None] = {}
        """By `id`, since a dataclass has no hash, and an attribute would be saved with it."""

    def watch_arguments(self, module: ModuleType) -> None:
        wrap(module, "TrainingArguments.__post_init__", self._make)

    def watch_transformers(self, module: ModuleType) -> None:
        wrap(module, "CallbackHandler.on_train_begin", self._begin_transformers)

    def watch_lightning(self, module: ModuleType) -> None:
        wrap(module, "_FitLoop.__init__", self._make, required=False)
        wrap(module, "_FitLoop.on_run_start", self._begin_lightning, required=False)

    def _make(self, original: Function, settings: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._made_at[id(settings)] = stack_here()
        return original(settings, *args, **kwargs)

    def _begin_transformers(self, original: Function, handler: Any, args: Any, *rest: Any, **named: Any) -> Any:
        sizes = int(args.gradient_accumulation_steps), int(args.per_device_train_batch_size)
        self._observer.note(TrainerStarted("transformers", type(args).__name__, *sizes, self._made_at.get(id(args))))
        return original(handler, args, *rest, **named)

    def _begin_lightning(self, original: Function, loop: Any) -> Any:
        trainer = loop.trainer
        # Lightning refuses to accumulate for a module that steps its optimizers itself.
        accumulation = int(trainer.accumulate_grad_batches) if trainer.lightning_module.automatic_optimization else None
        self._observer.note(TrainerStarted("lightning", "Trainer", accumulation, stack=self._made_at.get(id(loop))))
        return original(loop)
