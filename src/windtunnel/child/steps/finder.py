"""Marks the end of each step in the trace, and stops the script once enough of them have been seen."""

import contextlib
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch

from ...core.trace.entries import EndReason, StepEnds, StepKind
from ...core.trace.growth import HORIZON_STEPS, WINDOW_STEPS, growth_per_step
from ...core.trace.notes import KernelLimit, LaterStage, NotReached, StopReason
from .. import events
from ..events import Order
from ..fastforward.control import FastForward
from ..fastforward.source import find_stages
from ..frames import users_sources
from ..gpu.gpu import VirtualGpu
from .counting import StepTracker
from .modules import Modules

# When enough steps have been seen.

# Steps without a new peak before memory counts as steady: where all steps are alike, and where their sizes vary.
_QUIET_STEPS_IF_ALIKE, _QUIET_STEPS_IF_VARIED = 2, 12
MAX_STEPS = 60
# Batches of random size seldom show more distinct peaks than this in the last 24 of those steps.
_PEAKS_BY_CHANCE = 3
# Growth may yet stop, as a bounded queue's does, or reach the card's size. It is followed for some seconds.
_LAUNCHES_FOR_GROWTH = 200_000


class Sample(NamedTuple):
    """The state at the end of one step."""

    live_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    turnover_bytes: int
    launches: int


def reason_to_stop(samples: Sequence[Sample], limit_bytes: int) -> StopReason | None:
    if len(samples) <= _QUIET_STEPS_IF_ALIKE + 1:
        return None
    last = samples[-1]
    if growth := growth_per_step([each.live_bytes for each in samples[1:][-WINDOW_STEPS:]]):
        if len(samples) <= WINDOW_STEPS:
            return None
        room = limit_bytes - last.peak_reserved_bytes
        if room / growth > HORIZON_STEPS:
            return "steady"
        return "growth" if room < 0 or last.launches > _LAUNCHES_FOR_GROWTH else None
    recent = [each.turnover_bytes for each in samples[-_QUIET_STEPS_IF_ALIKE - 2 :]]
    are_alike = len({after - before for before, after in pairwise(recent)}) == 1
    # A script that keeps something only every few steps has rested in between.
    has_kept_more = any(after.live_bytes > before.live_bytes for before, after in pairwise(samples[1:][-MAX_STEPS:]))
    quiet = _QUIET_STEPS_IF_ALIKE if are_alike and not has_kept_more else _QUIET_STEPS_IF_VARIED
    if len(samples) > quiet and samples[-quiet - 1][1:3] == last[1:3]:
        return "steady"
    if len(samples) % MAX_STEPS:
        return None
    peaks = {each.peak_allocated_bytes for each in samples[-2 * _QUIET_STEPS_IF_VARIED :]}
    room = limit_bytes - last.peak_reserved_bytes
    is_trickle = (max(peaks) - min(peaks)) * HORIZON_STEPS < room * 2 * _QUIET_STEPS_IF_VARIED
    return "budget" if len(peaks) > _PEAKS_BY_CHANCE and not is_trickle else "steady"


# How long to wait for a first step, and for training where no optimizer exists and the source only speaks of it.
_LAUNCHES_BEFORE_A_STEP = 3_000_000
_LAUNCHES_BEFORE_A_BACKWARD = 200_000
# The parent holds the whole trace, at about 1 kB a kernel.
_MAX_LAUNCHES = 3_000_000
_ERRORS_WITHOUT_A_STEP = 64
_BACKWARD, _UPDATE = StepEnds("backward"), StepEnds("optimizer")
_SPEAKS_OF_TRAINING = re.compile(r"\.backward\(|\.fit\(|\.train\(\)|\boptim(\.|izer)|Trainer|autograd\.grad")
_SPEAKS_OF_AN_OPTIMIZER = re.compile(r"\boptim\.[A-Z]|\b(Adam\w*|SGD)\(")


class StepFinder:
    """`wanted` is a number of steps, "auto" or "all"."""

    def __init__(self, gpu: VirtualGpu, wanted: int | str, stop: Callable[[EndReason], NoReturn]) -> None:
        self.gpu = gpu
        self.modules = Modules(gpu)
        self.steps = StepTracker(self._work)
        self.optimizers = self.steps.optimizers
        self.stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.fast_forward = FastForward(gpu, stop, self.optimizers, is_enabled=wanted == "auto")
        self._wanted = wanted
        self._stop = stop
        self._samples: dict[StepEnds, list[Sample]] = defaultdict(list)
        self._launches_at_call: dict[tuple[StepKind, int], int] = {}
        self._launches_at_mark = self._errors_at_last_step = 0
        self._is_spoken_of: dict[re.Pattern[str], bool] = {}
        events.forward.before(lambda *_: self._call_begins("forward"))
        events.backward.before(lambda *_: self._call_begins("backward"))
        events.update.before(self._stop_before_update, Order.STOP)
        events.update.after(lambda *_: self.tag())
        events.update.after(self._stop_after_update, Order.STOP)
        self.steps.marked.subscribe(self._on_mark, Order.STEP)
        gpu.memory.error_raised.subscribe(self._stop_if_stuck, Order.STOP)
        gpu.many_launches.subscribe(self._stop_if_no_step_comes, Order.STOP)

    def compiled_call_ended(self, owner: torch.nn.Module) -> None:
        """A compiled function has run modules, which are not called then. `owner` stands for them."""
        self._launches_at_call["forward", threading.get_ident()] = -1
        self.steps.after_forward(owner, None)

    def tag(self) -> None:
        self.modules.tag(list(self.optimizers))

    def note_idle_optimizers(self) -> None:
        for optimizer in self._idle_optimizers():
            self.gpu.note(NotReached("optimizer", type(optimizer).__name__))

    def _idle_optimizers(self) -> list[torch.optim.Optimizer]:
        return [each for each in self.optimizers if each not in self.stepped]

    def _call_begins(self, kind: StepKind) -> None:
        self._launches_at_call[kind, threading.get_ident()] = self.gpu.launches

    def _work(self, kind: StepKind, subject: object) -> int:
        """Kernels, as the trace will count them. What runs on the host, or is a part of an update, is no step."""
        launches = self.gpu.launches
        if kind == "optimizer":
            return launches
        is_part_of_update = kind == "forward" and self.gpu.tracker.position.phase != "forward"
        has_launched = launches > self._launches_at_call[kind, threading.get_ident()]
        return max(launches - self._launches_at_mark, 1) if has_launched and not is_part_of_update else 0

    def _on_mark(self, mark: StepEnds, subject: Any, result: object) -> None:
        if mark.kind == "backward":
            self.modules.tag(list(self.optimizers), with_state=False)
        samples = self._sample(mark)
        if mark.kind == "backward":
            self.fast_forward.backward_ended()
            if not self.optimizers and not self._waits_for_training(_SPEAKS_OF_AN_OPTIMIZER):
                self._stop_if_enough(samples)
        elif mark.kind == "forward":
            self.fast_forward.forward_ended(subject)
            if len(samples) <= 2:
                self.tag()
            if self.optimizers or self._samples[_BACKWARD]:
                return
            is_waiting = self._waits_for_training(_SPEAKS_OF_TRAINING) or self._waits_for_a_module()
            if not is_waiting and self.steps.ends_step(mark):
                self._stop_if_enough(samples)

    def _stop_before_update(self, optimizer: torch.optim.Optimizer, _: object) -> None:
        if self.steps.is_first(optimizer) and len(self._samples[_UPDATE]) == self._wanted:
            self._stop("steps")

    def _stop_after_update(self, *_: object) -> None:
        self.fast_forward.update_ended()
        samples = self._samples[_UPDATE]
        # A GAN's second optimizer belongs to the step, and may be called only every few steps.
        if not self._idle_optimizers() or (self._wanted == "auto" and len(samples) >= MAX_STEPS):
            self._stop_if_enough(samples)

    def _sample(self, mark: StepEnds) -> list[Sample]:
        kind, self._launches_at_mark = mark.kind, self.gpu.launches
        gpu, memory = self.gpu, self.gpu.memory
        memory.synchronize()  # The host cannot run far ahead of the device, so other streams let go of their blocks.
        memory.update_peaks()
        gpu.guesser.step_ended(memory.last_id, is_update=kind != "forward")
        if not self.fast_forward.has_begun:
            gpu.trace.add(mark)
        if kind != "forward":
            gpu.trace.flush()
        if kind == "optimizer" or not self.optimizers:
            self._errors_at_last_step = memory.errors_raised
        peaks = memory.peak_allocated_bytes, memory.peak_reserved_bytes
        samples = self._samples[mark]
        samples.append(Sample(memory.live_bytes, *peaks, memory.turnover_bytes, gpu.launches))
        return samples

    def _stop_if_enough(self, samples: list[Sample]) -> None:
        is_full = self._wanted != "auto" and self.gpu.launches > _MAX_LAUNCHES
        if is_full:
            self.gpu.note(KernelLimit(_MAX_LAUNCHES))
        if is_full or (isinstance(self._wanted, int) and len(samples) >= self._wanted):
            self._note_later_stages()
            self._stop("steps")
        if self._wanted == "auto" and (reason := reason_to_stop(samples, self.gpu.memory.limit_bytes)):
            if not self.fast_forward.has_begun:
                self._note_later_stages()
            self.fast_forward.begin(reason, len(samples))

    def _note_later_stages(self) -> None:
        is_training = bool(self._samples[_BACKWARD])
        with contextlib.suppress(RecursionError):  # Generated source can nest too deeply to follow.
            for kind, line in find_stages(self.modules.alive(), is_training=is_training).items():
                self.gpu.trace.add(LaterStage(kind, line))

    def _stop_if_no_step_comes(self) -> None:
        has_stepped = self._samples[_UPDATE] if self.optimizers else any(self._samples.values())
        if not has_stepped and self._wanted != "all" and self.gpu.launches > _LAUNCHES_BEFORE_A_STEP:
            self._stop("budget")

    def _stop_if_stuck(self) -> None:
        """A script that skips each batch that does not fit would go on for ever."""
        if self.gpu.memory.errors_raised - self._errors_at_last_step >= _ERRORS_WITHOUT_A_STEP:
            self._stop("out-of-memory")

    def _waits_for_training(self, words: re.Pattern[str]) -> bool:
        """An evaluation or a warm-up often comes first, and must not be taken for the whole job."""
        if words not in self._is_spoken_of:
            self._is_spoken_of[words] = any(words.search("".join(lines)) for _, lines in users_sources())
        if self._is_spoken_of[words] and self._wanted != "all" and self.gpu.launches > _LAUNCHES_BEFORE_A_BACKWARD:
            self.gpu.note(NotReached("training"))
            self._stop("budget")
        return self._is_spoken_of[words]

    def _waits_for_a_module(self) -> bool:
        """Such as the decoder that follows a diffusion model's steps."""
        if self._wanted != "auto" or not (name := self.modules.first_uncalled()):
            return False
        if self.gpu.launches > _LAUNCHES_BEFORE_A_BACKWARD:
            self.gpu.note(NotReached("module", name))
        return self.gpu.launches <= _LAUNCHES_BEFORE_A_BACKWARD
