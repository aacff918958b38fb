"""A PyTorch memory snapshot, checked and sorted by GPU."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from windtunnel.core.results.oom import Site
from windtunnel.diagnose.oom.plain_pickle import load_plain
from windtunnel.diagnose.oom.sites import NO_STACK, site_of

_Size = Annotated[int, msgspec.Meta(ge=0)]
_MAX_BYTES = 1 << 64


class _Stacked(msgspec.Struct, kw_only=True):
    frames: Any = None


class _History(_Stacked):
    """Where torch 1.13 and 2.0 kept a block's stack."""

    real_size: _Size


class _Block(_Stacked):
    size: _Size
    state: str
    requested_size: _Size = 0
    history: Any = None


class _Segment(msgspec.Struct):
    address: _Size
    total_size: _Size
    blocks: list[_Block]
    device: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 0
    is_expandable: bool = False


class _Entry(_Stacked):
    action: str
    addr: int = 0
    size: _Size = 0
    device_free: _Size = 0


class _Snapshot(msgspec.Struct):
    segments: list[_Segment]
    device_traces: list[list[_Entry]] = []


class Event(NamedTuple):
    action: str
    address: int
    size: int
    site: Site
    device_free: int


class Held(NamedTuple):
    size: int
    site: Site


@dataclass
class Recording:
    """One GPU: its events, and its state after the last of them."""

    events: list[Event] = field(default_factory=list)
    live: dict[int, Held] = field(default_factory=dict)
    reserved: int = 0
    expandable: bool = False


def read_snapshot(data: bytes) -> dict[int, Recording]:
    """Raises ValueError with a clause that says why the file is no snapshot."""
    content = load_plain(data)
    # `torch.cuda.memory_snapshot()` gives the segments alone.
    content = {"segments": content} if isinstance(content, list) else content
    _check_extent(content, len(data))
    try:
        return _by_device(msgspec.convert(content, _Snapshot))
    except msgspec.ValidationError as error:
        raise ValueError(f"its content is not a snapshot's ({str(error)[:200]})") from error


def _check_extent(content: object, file_bytes: int) -> None:
    """A pickle can name one list many times over, and so describe far more than it holds."""
    if not isinstance(content, dict):
        return
    segments, traces = (_as_list(content.get(key)) for key in ("segments", "device_traces"))
    lists = traces + [segment.get("blocks") for segment in segments if isinstance(segment, dict)]
    if sum(len(_as_list(each)) for each in lists) > file_bytes:
        raise ValueError("it repeats its own content as no snapshot does")


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, tuple) else value if isinstance(value, list) else []


def _by_device(snapshot: _Snapshot) -> dict[int, Recording]:
    recordings: dict[int, Recording] = defaultdict(Recording)
    sites: dict[int, Site] = {}

    def site(frames: object) -> Site:
        if not isinstance(frames, list):
            return NO_STACK
        if id(frames) not in sites:
            sites[id(frames)] = site_of(frames)
        return sites[id(frames)]

    for segment in snapshot.segments:
        recording, address = recordings[segment.device], segment.address
        recording.reserved += _checked(segment.total_size)
        recording.expandable |= segment.is_expandable
        for block in segment.blocks:
            if block.state == "active_allocated":
                size, frames = _request_of(block)
                recording.live[address] = Held(_checked(size), site(frames))
            address += block.size
    for device, entries in enumerate(snapshot.device_traces):
        for entry in entries:
            where = site(entry.frames) if entry.action in ("alloc", "oom") else NO_STACK
            event = Event(entry.action, entry.addr, _checked(entry.size), where, _checked(entry.device_free))
            recordings[device].events.append(event)
    if not recordings:
        raise ValueError("it is empty: the process had put nothing on a GPU when it was taken")
    return dict(recordings)


def _request_of(block: _Block) -> tuple[int, object]:
    if isinstance(block.history, list) and block.history:
        history = msgspec.convert(block.history[0], _History)
        return history.real_size, history.frames
    return block.requested_size or block.size, block.frames


def _checked(size: int) -> int:
    if size >= _MAX_BYTES:
        raise ValueError("it has a size that no computer can address")
    return size
