"""A PyTorch memory snapshot, checked and replayed: who held memory at the peak, and what grew."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import msgspec

from windtunnel.core.results.oom import CallSite, Holder, SnapshotGrowth, SnapshotSummary
from windtunnel.diagnose.oom.failure import BEFORE_RECORDING, NO_STACK, Failure, site_of
from windtunnel.diagnose.oom.plain_pickle import load_plain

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


class MemoryEvent(NamedTuple):
    action: str
    address: int
    size: int
    site: CallSite
    device_free: int


class Held(NamedTuple):
    size: int
    site: CallSite


@dataclass
class Recording:
    """One GPU: its events, and its state after the last of them."""

    events: list[MemoryEvent] = field(default_factory=list)
    live: dict[int, Held] = field(default_factory=dict)
    reserved: int = 0
    expandable: bool = False


def read_snapshot(data: bytes) -> dict[int, Recording]:
    """Each GPU's recording in a snapshot. Raises ValueError with a clause that says why the file is no snapshot."""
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
    sites: dict[int, CallSite] = {}

    def site(frames: object) -> CallSite:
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
            event = MemoryEvent(entry.action, entry.addr, _checked(entry.size), where, _checked(entry.device_free))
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


# Early releases wrote "free" for the moment that a tensor lets go.
_FREES = ("free_requested", "free")
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_TIMELINE_POINTS = 60
_QUARTERS = 4


class MemoryHistory:
    """One GPU's recording, replayed. A moment is a count of events, from the recording's start and not the job's."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._events = recording.events
        self._start = _live_at_start(recording)
        live = dict(self._start)
        changes = (_apply(live, event) for event in self._events)
        self._held = list(accumulate(changes, initial=sum(held.size for held in self._start.values())))
        self.peak_bytes = max(self._held)
        self.failure_moments = [moment for moment, event in enumerate(self._events) if event.action == "oom"]

    def summary(self, device: int, device_count: int) -> SnapshotSummary:
        peak = self._held.index(self.peak_bytes)
        stride = -(-len(self._held) // _TIMELINE_POINTS)
        return SnapshotSummary(
            device=device,
            device_count=device_count,
            event_count=len(self._events),
            peak_bytes=self.peak_bytes,
            reserved_at_peak_bytes=self._reserved_at(peak),
            start_bytes=self._held[0],
            end_bytes=self._held[-1],
            holders=_holders(self._live_at(peak).values()),
            growth=self._growth(),
            timeline_bytes=[max(self._held[at : at + stride]) for at in range(0, len(self._held), stride)],
        )

    def last_failure(self, device: int) -> Failure | None:
        if not self.failure_moments:
            return None
        moment = self.failure_moments[-1]
        event, allocated = self._events[moment], self._held[moment]
        reserved = max(self._reserved_at(moment), allocated)
        return Failure(
            framework="pytorch",
            tags={"expandable"} if self._recording.expandable else set(),
            device=device,
            file=event.site.caller_file or event.site.file,
            line=event.site.caller_line or event.site.line,
            request=event.size,
            free=event.device_free,
            allocated=allocated,
            reserved=reserved,
            idle=reserved - allocated,
        )

    def _live_at(self, moment: int) -> dict[int, Held]:
        live = dict(self._start)
        for event in self._events[:moment]:
            _apply(live, event)
        return live

    def _reserved_at(self, moment: int) -> int:
        later = sum(_RESERVING.get(event.action, 0) * event.size for event in self._events[moment:])
        return max(self._recording.reserved - later, 0)

    def _growth(self) -> list[SnapshotGrowth]:
        """Up to the last failure where there is one, since unwinding the stack frees what had piled up."""
        end = self.failure_moments[-1] if self.failure_moments else len(self._events)
        live = self._live_at(end)
        births = {event.address: moment for moment, event in enumerate(self._events[:end]) if event.action == "alloc"}
        quarters: dict[CallSite, set[int]] = defaultdict(set)
        for address in births.keys() & live.keys():
            quarters[live[address].site].add(births[address] * _QUARTERS // end)
        return [
            SnapshotGrowth(
                site=holder.site,
                size_bytes=holder.size_bytes,
                block_count=holder.block_count,
                steady=len(quarters[holder.site]) == _QUARTERS,
            )
            for holder in _holders(live[address] for address in births if address in live)
        ]


def _live_at_start(recording: Recording) -> dict[int, Held]:
    """Undo the events. A block whose birth is not among them keeps its stack only if it lives to the end."""
    live = dict(recording.live)
    for event in reversed(recording.events):
        if event.action == "alloc":
            live.pop(event.address, None)
        elif event.action in _FREES:
            live[event.address] = Held(event.size, BEFORE_RECORDING)
    return live


def _apply(live: dict[int, Held], event: MemoryEvent) -> int:
    """Apply an event, and return the change in the bytes held."""
    if event.action != "alloc" and event.action not in _FREES:
        return 0
    gone = live.pop(event.address, None)
    change = -gone.size if gone else 0
    if event.action == "alloc":
        live[event.address] = Held(event.size, event.site)
        change += event.size
    return change


def _holders(blocks: Iterable[Held]) -> list[Holder]:
    sizes: Counter[CallSite] = Counter()
    counts: Counter[CallSite] = Counter()
    for size, site in blocks:
        sizes[site] += size
        counts[site] += 1
    return [Holder(site=site, size_bytes=size, block_count=counts[site]) for site, size in sizes.most_common()]
