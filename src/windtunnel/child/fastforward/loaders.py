"""Shortens every epoch once the steps are over, to its longest batch and a few more."""

import contextlib
import copy
import weakref
from dataclasses import dataclass
from typing import Any

from ...core.trace.notes import Data, LengthsVary, LongestBatch
from .. import events
from ..events import Order
from ..gpu.gpu import VirtualGpu
from ..patches import Function
from .batches import Shapes, find_longest, lengths_vary, shapes_of
from .loops import Loop

_MOST_SHAPES = 3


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

    def install(self) -> None:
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
        if len(current.shapes) < _MOST_SHAPES:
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
