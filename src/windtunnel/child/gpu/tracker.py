"""Knows where the script is: its stack, module, phase and stream."""

import contextlib
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from ...core.trace.shared import Context, Frame, Phase
from ..frames import link_frames
from .backend import native

T = TypeVar("T")

_MOST_FORWARD_CALLS = 1 << 20
_next_node_number = native._autograd._get_sequence_nr
_current_node = native._current_autograd_node
_is_grad_enabled = torch.is_grad_enabled


class Position(threading.local):
    """One thread's."""

    stack: Frame | None = None
    """The stack at the innermost `Tracker.call`, so that a kernel only walks the few frames below that."""
    module = ""
    phase: Phase = "forward"
    stream = 0
    forward: Context | None = None
    """In a compiled backward, which is all one autograd node: the forward call whose gradient is computed."""
    backend: tuple[str, tuple[tuple[str, str], ...]] | None = None
    """Inside an attention call: the backend that it takes, and why each faster one was refused."""

    def __init__(self) -> None:
        # Autograd numbers its nodes by thread. These two give the forward call that made each.
        self.node_numbers: list[int] = [-1]
        self.node_contexts: list[Context | None] = [None]


class Tracker:
    def __init__(self) -> None:
        self.position = Position()
        self._stacks: dict[tuple[Any, ...], Frame | None] = {}
        self._contexts: dict[tuple[Any, ...], Context] = {}
        self._code: list[CodeType] = []

    def call(self, module: str, phase: Phase, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function as a module's forward, or as a phase."""
        position = self.position
        outer = position.stack, position.module, position.phase
        position.stack, position.module, position.phase = self.stack(), module, phase
        try:
            return function(*args, **kwargs)
        finally:
            position.stack, position.module, position.phase = outer

    @contextlib.contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        outer, self.position.stream = self.position.stream, stream
        try:
            yield
        finally:
            self.position.stream = outer

    def here(self) -> Context:
        position = self.position
        phase, module, stream, forward = position.phase, position.module, position.stream, None
        if phase == "backward" and (forward := position.forward or self._forward_of_current_node()):
            # CUDA runs a node on its forward call's stream, unless a hook has chosen another.
            module, stream = forward.module, stream or forward.stream
        key = stream, phase, module, self.stack(), _is_grad_enabled(), forward
        context = self._contexts.get(key) or self._contexts.setdefault(key, Context(*key))
        if phase != "backward" and (number := _next_node_number()) > position.node_numbers[-1]:
            self._remember_forward(number, context)
        return context

    def stack(self) -> Frame | None:
        frame: FrameType | None = sys._getframe(2)
        frames = []
        key: list[Any] = [self.position.stack]
        while frame is not None and (code := frame.f_code) is not _CALL:
            frames.append(frame)
            key += id(code), frame.f_lasti
            frame = frame.f_back
        try:
            return self._stacks[tuple(key)]
        except KeyError:
            self._code += [frame.f_code for frame in frames]  # Kept, so that no other code gets the same id.
            lines = [(frame.f_code, frame.f_lineno) for frame in reversed(frames)]
            return self._stacks.setdefault(tuple(key), link_frames(lines, self.position.stack))

    def _remember_forward(self, number: int, context: Context) -> None:
        numbers, contexts = self.position.node_numbers, self.position.node_contexts
        numbers.append(number)
        contexts.append(context)
        if len(numbers) > _MOST_FORWARD_CALLS:
            del numbers[: len(numbers) // 2], contexts[: len(contexts) // 2]

    def _forward_of_current_node(self) -> Context | None:
        """A node is numbered before its kernel runs. A view has no kernel, and counts with the one after it."""
        node = _current_node()
        if node is None:
            return None
        contexts = self.position.node_contexts
        index = bisect_right(self.position.node_numbers, node._sequence_nr())
        return contexts[index] if index < len(contexts) else None


_CALL = Tracker.call.__code__
