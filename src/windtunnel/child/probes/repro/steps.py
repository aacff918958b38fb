"""Logs what each of the script's steps learned, and ends the run after enough of them."""

import contextlib
import os
import posix
import time
from typing import Any

import torch

from ....core.trace.entries import StepEnds
from ... import events
from ...ending import begin_training, leave
from ...events import Order
from ...steps.counting import StepTracker, count_weights
from .fingerprint import local, tensors_in, unwatched
from .ledger import Ledger
from .modules import ModuleTracker, is_watched
from .probe import Probe
from .setup import describe_setup
from .state import StateRecorder

_WAIT_FOR_RANKS_SECONDS = 30
_now = getattr(time.perf_counter, "__wrapped__", time.perf_counter)  # The script's clock may be pinned.


class Steps:
    """Logs each step, with the losses and the state that belong to it."""

    def __init__(self, probe: Probe, ledger: Ledger, modules: ModuleTracker) -> None:
        self._probe = probe
        self._ledger = ledger
        self._state = StateRecorder(modules) if probe.settings["state"] else None
        self._steps = StepTracker(lambda kind, it: count_weights(kind, it) if kind != "forward" or is_watched() else 0)
        self._kind = "forward"
        self._losses: list[float] = []
        self._first_step_at = 0.0
        events.backward.before(self._before_backward)
        events.backward.after(lambda _, gradients: ledger.anchor("weights", "gradient", gradients))
        events.update.before(self._before_update, Order.STEP)
        events.update.after(self._after_update)
        self._steps.marked.subscribe(self._on_mark, Order.STOP)
        probe.note("setup", **describe_setup())

    def _before_backward(self, roots: object, _: object) -> None:
        self._ledger.anchor("loss", "loss", roots)
        with unwatched():
            scalars = [tensor for root in tensors_in(roots) if (tensor := local(root)) is not None]
            self._losses += [float(tensor.detach().real) for tensor in scalars if tensor.numel() == 1]

    def _before_update(self, optimizer: torch.optim.Optimizer, _: object) -> None:
        if self._state and self._kind != "optimizer" and self._steps.is_first(optimizer):
            self._probe.note("start", state=self._state.of_start(optimizer))

    def _after_update(self, optimizer: torch.optim.Optimizer, _: object) -> None:
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._ledger.anchor("weights", "weights", trained)

    def _on_mark(self, mark: StepEnds, subject: Any, result: object) -> None:
        if not self._steps.ends_step(mark):
            return
        if mark.kind != self._kind:
            self._kind, self._probe.steps = mark.kind, 0
        if mark.kind != "forward":
            self._end_step(subject if mark.kind == "optimizer" else None)
        elif self._steps.counter.counts[mark] > self._probe.steps:  # Not twice, where a busier module takes over.
            self._ledger.anchor("output", "output", result)
            self._end_step(None, result)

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
