"""Writes observations to the trace."""

import sys
import traceback
from collections.abc import Callable

from ...core.trace.file import TraceWriter
from ...core.trace.notes import Note
from ...core.trace.shared import Frame
from ..frames import is_ours, is_users, link_frames


class Observer:
    def __init__(self, trace: TraceWriter) -> None:
        self._trace = trace
        self._seen: set[tuple[object, ...]] = set()
        self.at_end: list[Callable[[], None]] = []

    def note(self, note: Note) -> None:
        """Add a note to the trace once for each stack, which is the present one unless the note has its own."""
        stack = note.stack or stack_here()
        key = type(note), *note[:-1], *((frame.file, frame.line) for frame in (stack.outwards() if stack else ()))
        if key not in self._seen:
            self._seen.add(key)
            self._trace.add(note._replace(stack=stack))

    def finish(self) -> None:
        for action in self.at_end:
            action()


def stack_here() -> Frame | None:
    """Unlike the tracker's, it can be had before torch is imported."""
    return link_frames([(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())][::-1])


def is_called_by_user() -> bool:
    """Whether the nearest caller that is not ours is the user's own code."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_users(next((file for file in frames if not is_ours(file)), "<none>"))
