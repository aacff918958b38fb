"""Replays one GPU's recording: who held memory at the peak, and what grew."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate

from windtunnel.core.results.oom import Growth, Holder, Site, SnapshotSummary
from windtunnel.diagnose.oom.failure import Failure
from windtunnel.diagnose.oom.sites import BEFORE_RECORDING
from windtunnel.diagnose.oom.snapshot import Event, Held, Recording

# Early releases wrote "free" for the moment that a tensor lets go.
_FREES = ("free_requested", "free")
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_TIMELINE_POINTS = 60
_QUARTERS = 4


class History:
    """A moment is a count of events: 0 is the start of the recording, which may be long after the job's."""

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

    def _growth(self) -> list[Growth]:
        """Up to the last failure where there is one, since unwinding the stack frees what had piled up."""
        end = self.failure_moments[-1] if self.failure_moments else len(self._events)
        live = self._live_at(end)
        births = {event.address: moment for moment, event in enumerate(self._events[:end]) if event.action == "alloc"}
        quarters: dict[Site, set[int]] = defaultdict(set)
        for address in births.keys() & live.keys():
            quarters[live[address].site].add(births[address] * _QUARTERS // end)
        return [
            Growth(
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


def _apply(live: dict[int, Held], event: Event) -> int:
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
    sizes: Counter[Site] = Counter()
    counts: Counter[Site] = Counter()
    for size, site in blocks:
        sizes[site] += size
        counts[site] += 1
    return [Holder(site=site, size_bytes=size, block_count=counts[site]) for site, size in sizes.most_common()]
