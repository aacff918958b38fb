"""Finds the script's steps, logs what each one learned, and ends the run after enough of them."""

import contextlib
import os
import posix
import time
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...ending import begin_training, leave
from ...patches import Function, wrap
from .fingerprint import local, tensors_in, unwatched
from .ledger import Ledger
from .modules import Module, ModuleTracker, is_watched
from .probe import Probe
from .setup import describe_setup
from .state import StateRecorder

_KINDS = ("forward", "backward", "optimizer")
_WAIT_FOR_RANKS_SECONDS = 30
_now = getattr(time.perf_counter, "__wrapped__", time.perf_counter)  # The script's clock may be pinned.


class Steps:
    """A step is an update of the first optimizer; while there is none, a backward; else a repeated forward."""

    def __init__(self, probe: Probe, ledger: Ledger, modules: ModuleTracker) -> None:
        self._probe = probe
        self._ledger = ledger
        self._state = StateRecorder(modules) if probe.settings["state"] else None
        self._kind = "forward"
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None
        self._model: weakref.ref[Module] | None = None
        self._updates_open = 0
        self._has_updated = False
        self._losses: list[float] = []
        self._first_step_at = 0.0
        modules.after_outermost = self._after_forward
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(torch.amp.GradScaler, "update", self._update_scale)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.autograd, "grad", self._backward)
        probe.note("setup", **describe_setup())

    def _count_by(self, kind: str) -> None:
        if _KINDS.index(kind) > _KINDS.index(self._kind):
            self._kind, self._probe.steps = kind, 0

    def _make_optimizer(self, original: Function, *args: Any, **options: Any) -> None:
        original(*args, **options)
        self._count_by("optimizer")

    def _after_forward(self, module: Module, result: object) -> None:
        # In a loader's worker, modules are transforms.
        if self._kind != "forward" or torch.utils.data.get_worker_info() or not any(True for _ in module.parameters()):
            return
        if self._model is None or self._model() is None:
            self._model = weakref.ref(module)
        if self._model() is module and not torch.is_grad_enabled():
            self._ledger.anchor("output", "output", result)
            self._end_step(None, result)

    def _backward(self, original: Function, *args: Any, **options: Any) -> Any:
        if torch._C._current_autograd_node() is not None:  # Checkpointing runs a backward inside the backward.
            return original(*args, **options)
        self._count_by("backward")
        roots = args[0] if args else options.get("tensors", options.get("outputs"))
        self._ledger.anchor("loss", "loss", roots)
        with unwatched():
            scalars = [tensor for root in tensors_in(roots) if (tensor := local(root)) is not None]
            self._losses += [float(tensor.detach().real) for tensor in scalars if tensor.numel() == 1]
        gradients = original(*args, **options)
        self._ledger.anchor("weights", "gradient", gradients)
        if self._kind == "backward":
            self._end_step(None)
        return gradients

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
            self._count_by("optimizer")
        if self._optimizer() is optimizer:
            self._updates_open += 1  # A subclass's `step` may call its base's.
            if self._state and self._probe.steps == 0 and self._updates_open == 1:
                self._probe.note("start", state=self._state.of_start(optimizer))

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._ledger.anchor("weights", "weights", trained)
        if self._optimizer and self._optimizer() is optimizer:
            self._updates_open -= 1
            if not self._updates_open:
                self._has_updated = True
                self._end_step(optimizer)

    def _update_scale(self, original: Function, *args: Any, **options: Any) -> None:
        original(*args, **options)
        if not self._has_updated and self._losses:  # The scaler skipped the update, which is a step all the same.
            self._end_step(None)
        self._has_updated = False

    def _end_step(self, optimizer: torch.optim.Optimizer | None, output: object = None) -> None:
        probe, losses, self._losses = self._probe, self._losses, []
        if not probe.name:
            return
        probe.steps += 1
        if probe.steps == 1:
            self._first_step_at = _now()
            begin_training(probe.scratch)
            probe.note("setup", **describe_setup())
            if not is_watched():
                probe.note("other-thread")
        state = self._state.of_step(optimizer, output) if self._state else None
        probe.note("step", kind=self._kind, number=probe.steps, losses=losses, seconds=_now(), state=state)
        probe.record((("step", self._kind, None, None, None, False, ""), probe.steps, 0, (), 0, "", (), b""))
        probe.flush()
        if probe.steps >= self._last_step():
            probe.note("cut")
            self._wait_for_other_ranks()
            leave(probe.scratch)

    def _last_step(self) -> float:
        """The first rank to run out of time names a step a little ahead, so that all end at the same one."""
        limit, seconds = self._probe.settings["steps"] or float("inf"), self._probe.settings["seconds"]
        if seconds is None:
            return limit
        agreed = self._probe.folder / "last-step"
        if _now() - self._first_step_at > seconds:
            with contextlib.suppress(FileExistsError):
                posix.symlink(str(self._probe.steps + 2), agreed)
        try:
            return min(limit, int(posix.readlink(agreed)))
        except FileNotFoundError:
            return limit

    def _wait_for_other_ranks(self) -> None:
        """A rank that left first would break the collective that another is finishing."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        posix.mkdir(self._probe.folder / f"done-{self._probe.name}")
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size())
        deadline = _now() + _WAIT_FOR_RANKS_SECONDS
        while sum(name.startswith("done-") for name in posix.listdir(self._probe.folder)) < ranks and _now() < deadline:
            time.sleep(0.01)
