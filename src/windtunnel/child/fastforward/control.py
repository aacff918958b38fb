"""Lets the script run on once memory is steady, with its epochs cut short, until it goes back to training."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sized
from typing import Any, NoReturn

import torch

from ...core.trace.entries import EndReason
from ...core.trace.notes import (
    SKIPPING_SECONDS,
    Evaluated,
    Expected,
    LaterPart,
    SkippingAhead,
    SkippingStopped,
    StopCause,
    StopReason,
)
from ...core.trace.shared import Frame
from ..gpu.gpu import VirtualGpu
from ..patches import Function, wrap
from .loaders import Loaders
from .source import find_mentions

_MAX_LAUNCHES = 100_000
"""On top of those of a few steps."""
_MAX_STEPS = 4
_STARTERS = ("/subprocess.py", "/os.py", "<frozen os>")


class FastForward:
    """It acts only where the number of steps was left to us."""

    def __init__(
        self, gpu: VirtualGpu, stop: Callable[[EndReason], NoReturn], optimizers: Sized, *, is_enabled: bool
    ) -> None:
        self.gpu = gpu
        self.is_enabled = is_enabled
        self.loaders = Loaders(gpu)
        self._expected: dict[LaterPart, Frame | None] = {}
        """What a library's settings ask for."""
        self.generations = 0
        """How many are under way."""
        self._optimizers = optimizers
        self._stop = stop
        self._reason: StopReason | None = None
        self._backwards = self._updates = 0
        self._last_launch = self._last_backward = 0
        self._calls: set[Frame | None] = set()
        self._trained: set[int] = set()
        self._evaluated_first: set[int] = set()
        self._eval_lines: set[tuple[str, int]] = set()
        self._has_evaluated = self._has_evaluated_since = False

    def install(self) -> None:
        self.loaders.install()
        wrap(torch.nn.Module, "eval", self._note_eval_line)

    @property
    def has_begun(self) -> bool:
        return self._reason is not None

    @property
    def may_shorten_generation(self) -> bool:
        """Not within a step that trains on what is generated."""
        return self.is_enabled and (self.has_begun or not (self._optimizers or self._backwards))

    def begin(self, reason: StopReason, steps: int) -> None:
        """Enough steps have been seen. Stops the script, unless there is more to reach."""
        if self.has_begun:
            return
        if not self._backwards:
            self.loaders.step_taken()
        if reason == "growth" or not self._has_more_to_reach():
            self._stop(reason)
        self._reason = reason
        backwards_per_step = self._backwards // max(steps, 1)
        self._last_backward = self._backwards + _MAX_STEPS * max(backwards_per_step, 1)
        self._last_launch = self.gpu.launches + _MAX_LAUNCHES + _MAX_STEPS * self.gpu.launches // max(steps, 1)
        self.loaders.shorten(accumulates=backwards_per_step > 1)
        self.gpu.note(SkippingAhead(reason))
        self.gpu.trace.flush()
        for owner, name in ((os, "system"), (subprocess, "Popen._execute_child")):
            wrap(owner, name, self._stop_before_a_program)
        with contextlib.suppress(ValueError):  # In another thread than the main one.
            signal.signal(signal.SIGALRM, lambda *_: self._give_up("seconds"))
            signal.alarm(SKIPPING_SECONDS)

    def forward_ended(self, module: torch.nn.Module) -> None:
        call, has_gradients = self.gpu.tracker.stack(), torch.is_grad_enabled()
        is_new = self.has_begun and call not in self._calls
        # A frozen teacher is in evaluation mode too, but is never trained, and is called in every step.
        if not module.training and (is_new or (not has_gradients and id(module) in self._trained)):
            self._has_evaluated |= self._updates > 0
            self._has_evaluated_since |= self.has_begun
            self.gpu.note(Evaluated(is_after_an_update=self._updates > 0))
        elif has_gradients:
            self._trained.add(id(module))
            if id(module) in self._evaluated_first:
                self.gpu.note(Evaluated(is_after_an_update=False))
        elif not module.training:
            self._evaluated_first.add(id(module))
        if not self.has_begun:
            self._calls.add(call)
        elif self.gpu.launches > self._last_launch:
            self._give_up("kernels")

    def backward_ended(self) -> None:
        self._backwards += 1
        self._updates += not self._optimizers
        self.loaders.step_taken()
        is_training_again = self._has_evaluated_since or self.loaders.has_new_epoch
        if self._reason and (is_training_again or self._backwards > self._last_backward):
            self._stop(self._reason)

    def update_ended(self) -> None:
        self._updates += 1

    def expect(self, *, evaluation: object, saving: object) -> None:
        """Note what a library's settings ask for."""
        asked: dict[LaterPart, object] = {"evaluation": evaluation, "saving": saving}
        self._expected.update({part: self.gpu.tracker.stack() for part, is_asked in asked.items() if is_asked})

    def note_expected(self) -> None:
        for kind, line in self._find_expected().items():
            self.gpu.trace.add(Expected(kind, line))

    def _find_expected(self) -> dict[LaterPart, Frame | None]:
        """An `eval()` that has run with no evaluation to follow was only freezing a module."""
        passed = set() if self._evaluated_first & self._trained else self._eval_lines
        return {**find_mentions(passed), **self._expected} if self._backwards else {}

    def _has_more_to_reach(self) -> bool:
        awaited = self._find_expected().keys() - ({"evaluation"} if self._has_evaluated else set())
        can_end_epoch = self.loaders.has_epochs or bool(self._expected)
        return bool(self.generations or (can_end_epoch and (awaited or self.loaders.lengths_vary)))

    def _stop_before_a_program(self, start: Function, /, *args: Any, **kwargs: Any) -> Any:
        """At its end, a script for a rented machine may copy its results away or shut the machine down."""
        stack = self.gpu.tracker.stack()
        frames = stack.outwards() if stack else ()
        if next((frame.is_users for frame in frames if not frame.file.endswith(_STARTERS)), False):
            self._give_up("program")
        return start(*args, **kwargs)

    def _note_eval_line(self, original: Function, module: torch.nn.Module) -> Any:
        caller = sys._getframe(2)
        self._eval_lines.add((caller.f_code.co_filename, caller.f_lineno))
        return original(module)

    def _give_up(self, cause: StopCause) -> NoReturn:
        self.gpu.note(SkippingStopped(cause))
        self._stop(self._reason or "steady")
