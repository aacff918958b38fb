"""Fast-forward: cuts epochs and other long loops short, to reach what follows them."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from ...core.trace.entries import EndReason
from ...core.trace.growth import growth_per_step
from ...core.trace.notes import (
    SKIPPING_SECONDS,
    Data,
    Evaluated,
    Expected,
    LaterPart,
    LengthsVary,
    LongestBatch,
    LoopKind,
    Projected,
    SkippingAhead,
    SkippingStopped,
    StopCause,
    StopReason,
)
from ...core.trace.shared import Frame
from .. import events
from ..events import Order
from ..gpu.gpu import VirtualGpu
from ..patches import Function, wrap
from .source import find_mentions

# Cutting short a long loop that does not train, and allocating what its remaining turns would have piled up.

_TURNS_TO_SEE_GROWTH = 7
_LAUNCHES_WORTH_SKIPPING = 5_000
_PIECES = 32


class Loop:
    def __init__(self, gpu: VirtualGpu, kind: LoopKind) -> None:
        self._gpu, self._kind = gpu, kind
        self._first_launch = gpu.launches
        self._live_bytes: list[int] = []
        self._stand_ins: list[torch.Tensor] = []

    def can_end(self, turns_left: int | None, growing_share: float = 1) -> bool:
        """Call it at the same point of each turn. `growing_share` of the turns left add memory as those seen do."""
        live = self._live_bytes
        live.append(self._gpu.memory.live_bytes)
        if self._stand_ins:
            self._stand_ins.clear()
            return True
        launches = self._gpu.launches - self._first_launch
        is_short = turns_left is not None and turns_left * launches < _LAUNCHES_WORTH_SKIPPING * len(live)
        if is_short or len(live) < _TURNS_TO_SEE_GROWTH:
            return False
        size_bytes = int(growth_per_step(live[2:]) * (turns_left or 0) * growing_share)
        self._gpu.note(Projected(self._kind, turns_left or 0, size_bytes))
        # One more turn then runs beside them, as the last one would.
        for _ in range(_PIECES if size_bytes else 0):
            self._stand_ins.append(torch.empty(size_bytes // _PIECES, dtype=torch.uint8, device=self._gpu.device))
        return not self._stand_ins


# Whether a loader's batches vary in length, and which of them is the longest.

_SECONDS_TO_SEARCH = 5
_MAX_SAMPLES = 200_000
_MAX_DEPTH = 4

Shapes = tuple[tuple[int, ...], ...]


class Longest(NamedTuple):
    batch: Any
    samples_measured: int
    samples: int


def shapes_of(batch: Any) -> Shapes:
    """Text that the loop tokenizes itself counts by its longest string."""
    leaves = list(leaves_of(batch, _MAX_DEPTH))
    tensors = tuple(tuple(each.shape) for each in leaves if isinstance(each, torch.Tensor))
    has_inputs = any(len(shape) > 1 for shape in tensors)
    texts = [len(each) for each in leaves if isinstance(each, str) and not has_inputs]
    return (*tensors, (len(texts), max(texts))) if texts else tensors


def lengths_vary(seen: set[Shapes]) -> bool:
    """The last batch of an epoch is shorter in its first dimension alone."""
    return len(seen) > 2 or len({frozenset(shape[1:] for shape in shapes) for shapes in seen}) > 1


def find_longest(iterator: Any) -> Longest | None:
    """Of the batches that the sampler gives in one epoch, the one that is largest once padded."""
    dataset, deadline = iterator._dataset, time.monotonic() + _SECONDS_TO_SEARCH
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return None
    longest: Any = None
    most = measured = 0
    try:
        for indices in iterator._index_sampler:
            samples = _fetch(dataset, indices) if iterator._auto_collation else [dataset[indices]]
            measured += len(samples)
            if (size := len(samples) * max(map(_size_of, samples))) > most:
                most, longest = size, samples if iterator._auto_collation else samples[0]
            if measured >= _MAX_SAMPLES or time.monotonic() > deadline:
                return Longest(iterator._collate_fn(longest), measured, max(len(dataset), measured))
        return Longest(iterator._collate_fn(longest), measured, measured)
    except Exception:  # The data set may work only in a worker. The report then says that this was not reached.
        return None


def _fetch(dataset: Any, indices: Any) -> Any:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(indices) if fetch_all else [dataset[index] for index in indices]


def _size_of(sample: Any) -> int:
    """In elements. Text counts only where nothing has been made of it yet."""
    leaves = list(leaves_of(sample, _MAX_DEPTH))
    arrays = [each for each in leaves if not isinstance(each, str)]
    numbers = sum(len(each) if isinstance(each, list | tuple) else torch.Size(each.shape).numel() for each in arrays)
    return numbers if numbers > len(arrays) else max(sum(len(each) for each in leaves if isinstance(each, str)), 1)


def leaves_of(value: Any, depth: int) -> Iterator[Any]:
    """Tensors, arrays, strings and lists of numbers."""
    is_sequence = isinstance(value, list | tuple)
    if isinstance(value, str) or isinstance(getattr(value, "shape", None), tuple):
        if not getattr(value, "is_nested", False):
            yield value
    elif is_sequence and value and isinstance(value[0], int | float) and isinstance(value[-1], int | float):
        yield value
    elif depth and (is_sequence or isinstance(value, Mapping)):
        for each in value if is_sequence else value.values():
            yield from leaves_of(each, depth - 1)
    elif depth and isinstance(fields := getattr(value, "__dict__", None), dict):
        yield from leaves_of(fields, min(depth - 1, 2))


# Shortens every epoch once the steps are over, to its longest batch and a few more.

_MAX_SHAPES = 3


@dataclass
class _Pass:
    """One iteration over a loader."""

    loop: Loop
    shapes: set[Shapes]
    """Of all passes over its loader."""
    has_length: bool
    last_batches: list[Any] | None = None
    """What it gives before it ends, once that has been decided."""


class Loaders:
    def __init__(self, gpu: VirtualGpu) -> None:
        self.is_shortening = False
        self.has_new_epoch = False
        """Whether the script has gone back to its training data since."""
        self._gpu = gpu
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._shapes: dict[int, set[Shapes]] = {}
        self._latest: _Pass | None = None
        self._training: _Pass | None = None
        self._accumulates = self._has_seen_all = False
        events.batch.around(self._next, Order.FAST_FORWARD)

    @property
    def has_epochs(self) -> bool:
        """A script that reads a stream seldom expects it to end."""
        return self._training is not None and self._training.has_length

    @property
    def lengths_vary(self) -> bool:
        return self._training is not None and not self._has_seen_all and lengths_vary(self._training.shapes)

    @property
    def has_given_all(self) -> bool:
        """Whether the training loader has nothing more to give before it is cut short."""
        return not self.lengths_vary or (self._training is not None and self._training.last_batches == [])

    def step_taken(self) -> None:
        """The loader that gave the latest batch is the one that feeds the steps."""
        if not self.is_shortening:
            self._training = self._latest
            if self.lengths_vary:
                self._gpu.note(LengthsVary("training"))

    def shorten(self, *, accumulates: bool) -> None:
        self.is_shortening, self._accumulates = True, accumulates

    def _next(self, original: Function, iterator: Any) -> Any:
        current = self._pass_of(iterator)
        if self.is_shortening and current.last_batches is None:
            self._decide(current, iterator)
        if current.last_batches is not None:
            if not current.last_batches:
                raise StopIteration
            return current.last_batches.pop()
        try:
            batch = original(iterator)
        except StopIteration:
            if current is self._training:  # A whole epoch has been seen, and its longest batch with it.
                self._has_seen_all = True
                self._gpu.note(LongestBatch("training", 1, 1))
            raise
        self._latest = current
        if len(current.shapes) < _MAX_SHAPES:
            current.shapes.add(shapes_of(batch))
        return batch

    def _pass_of(self, iterator: Any) -> _Pass:
        # With persistent workers, one iterator serves every epoch.
        if iterator not in self._passes or not iterator._num_yielded:
            shapes = self._shapes.setdefault(id(iterator._index_sampler), set())
            self._passes[iterator] = _Pass(Loop(self._gpu, "evaluation"), shapes, _batches_left(iterator) is not None)
            self.has_new_epoch |= self.is_shortening and self._training is not None and shapes is self._training.shapes
        return self._passes[iterator]

    def _decide(self, current: _Pass, iterator: Any) -> None:
        is_training = current is self._training
        if not is_training and not (current.has_length and current.loop.can_end(_batches_left(iterator))):
            return
        current.last_batches = []
        if self.lengths_vary if is_training else lengths_vary(current.shapes):
            kind: Data = "training" if is_training else "evaluation"
            self._gpu.note(LengthsVary(kind))
            if longest := find_longest(iterator):
                self._gpu.note(LongestBatch(kind, longest.samples_measured, longest.samples))
                # Twice, so that one meets an earlier micro-batch's gradients. A loop may change its batch in place.
                again = [copy.deepcopy(longest.batch)] if is_training and self._accumulates else []
                current.last_batches = [longest.batch, *again]


def _batches_left(iterator: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return max(len(iterator) - int(iterator._num_yielded), 0)
    return None


# Lets the script run on once memory is steady, with its epochs cut short, until it goes back to training.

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
