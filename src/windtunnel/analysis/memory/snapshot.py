"""A trace as a PyTorch memory snapshot, in the form of `torch.cuda.memory._snapshot()`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from windtunnel.analysis.memory.assess import usable_bytes
from windtunnel.analysis.memory.replay import replay
from windtunnel.core.allocator import Block, CachingAllocator
from windtunnel.core.hardware import Gpu
from windtunnel.core.trace.entries import Alloc, Entry, Free
from windtunnel.core.trace.shared import Frame

_FORMAT = 1


def make_snapshot(entries: Sequence[Entry], gpu: Gpu) -> dict[str, Any]:
    history = _History()
    segments = replay(entries, usable_bytes(gpu), gpu.capacity_bytes, history.watch).allocator.segments()
    for block in (block for segment in segments for block in segment["blocks"]):
        block["frames"] = history.live[block["address"]]["frames"] if block["address"] in history.live else []
    return {"windtunnel_snapshot": _FORMAT, "segments": segments, "device_traces": [history.events]}


class _History:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self.live: dict[int, dict[str, Any]] = {}
        """The event that allocated each live block, by its address."""
        self._segments: set[tuple[int, int, int]] = set()
        self._seen = 0, 0
        self._frames = cache(_frames)

    def watch(self, allocator: CachingAllocator, entry: Entry, block: Block | None) -> None:
        if (now := (allocator.reserved_bytes, allocator.retries)) != self._seen:
            self._seen = now
            self._follow_segments(allocator)
        if type(entry) is Alloc and block:
            frames = self._frames(entry.context.stack)
            self.live[block.address] = self._add("alloc", block.address, entry.size_bytes, entry.context.stream, frames)
        elif type(entry) is Free and block:
            made = self.live.pop(block.address)
            for action in ("free_requested", "free_completed"):
                self._add(action, made["addr"], made["size"], made["stream"], made["frames"])

    def _follow_segments(self, allocator: CachingAllocator) -> None:
        segments = {(each["address"], each["total_size"], each["stream"]) for each in allocator.segments()}
        for action, changed in (("free", self._segments - segments), ("alloc", segments - self._segments)):
            for address, size, stream in sorted(changed):
                self._add(f"segment_{action}", address, size, stream, [])
        self._segments = segments

    def _add(self, action: str, address: int, size: int, stream: int, frames: list[Any]) -> dict[str, Any]:
        """A rehearsal has no clock, so an event's time is its number."""
        event = {"action": action, "addr": address, "size": size, "stream": stream, "frames": frames}
        self.events.append(event | {"time_us": len(self.events)})
        return event


def _frames(stack: Frame | None) -> list[dict[str, Any]]:
    frames = stack.outwards() if stack else ()
    return [{"filename": frame.file, "line": frame.line, "name": frame.function} for frame in frames]
