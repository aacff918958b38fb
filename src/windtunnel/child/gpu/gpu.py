"""The state that all parts of the virtual GPU share."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

from ...core.trace.entries import Sync
from ...core.trace.file import TraceWriter
from ...core.trace.notes import Note
from ...core.trace.shared import Context
from ..distributed.rank import Rank
from ..events import Signal
from .backend import register_backend
from .card import Card
from .contents import Contents
from .guesses import Guesser
from .memory import DeviceMemory
from .tracker import Tracker


class VirtualGpu:
    """`give_up` ends the rehearsal with a reason. It must not be an error that the script could catch and ignore."""

    def __init__(self, settings: dict[str, Any], trace: TraceWriter, give_up: Callable[[str], NoReturn]) -> None:
        self.device = register_backend()
        self.trace = trace
        self.give_up = give_up
        self.card = Card(settings["card"], trace)
        self.rank = Rank(**settings.get("rank", {}))
        self.tracker = Tracker()
        errors_to_raise = settings.get("errors_to_raise")
        self.memory = DeviceMemory(
            self.device,
            trace,
            total_bytes=settings["card"]["capacity_bytes"],
            limit_bytes=settings["limit_bytes"],
            errors_to_raise=math.inf if errors_to_raise is None else errors_to_raise,
        )
        self.contents = Contents()
        self.guesser = Guesser(trace, give_up)
        self.launches = 0
        self.many_launches: Signal[[]] = Signal()
        """Every few thousand kernels."""
        self.workspaces: dict[tuple[int | None, int], int] = {}
        """The ids of cuBLAS's workspaces, by thread and stream."""
        self.workspace_bytes: int | None = None
        """Their size, where the script has set it."""
        self._noted: set[tuple[type, Note]] = set()

    def sync(self, context: Context, cause: str, *, stream: int | None = None, event: int | None = None) -> None:
        self.memory.synchronize()
        self.trace.add(Sync(context, cause, stream, event))

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes, as the driver gives them."""
        free = self.memory.limit_bytes - self.memory.allocator.reserved_bytes
        return max(free, 0), self.card.read("capacity_bytes")

    def note(self, note: Note) -> None:
        """Add a note to the trace with the present stack, unless the same was noted before."""
        if (type(note), note) not in self._noted:
            self._noted.add((type(note), note))
            self.trace.add(note._replace(stack=self.tracker.stack()))
