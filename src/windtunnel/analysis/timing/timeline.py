"""Plays a step: the host runs ahead and queues work, and each stream does its own in order."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from windtunnel.analysis.timing.kernels.families import UNKNOWN, Price
from windtunnel.analysis.timing.work import Work
from windtunnel.core.trace.entries import Collective, Copy, Launch, LoaderWait, StreamEvent, Sync

# The driver blocks the host once about this many launches wait.
_QUEUE_DEPTH = 1024
# NCCL's kernels hold SMs and use memory. Those that run beside one lose this share of its time.
_CONTENTION = 0.1
# A small pageable copy to the device travels with the launch, so the host does not wait for it.
_LARGEST_QUEUED_COPY_BYTES = 64 << 10


class Scale(NamedTuple):
    """Factors on each kind of time: for the ends of the range, and to ask what one kind adds."""

    kernels: float = 1
    unknown_kernels: float = 1
    host: float = 1
    communication: float = 1
    copies: float = 1
    loader: float = 0


class Placed(NamedTuple):
    work: Work
    host_start: float
    host_end: float
    device_start: float
    device_end: float


class Timeline:
    """`main` is the stream with most of the kernels. It pays for the SMs that the others take."""

    def __init__(self, main: int, scale: Scale) -> None:
        self._main, self._scale = main, scale
        self._host = 0.0
        self._streams: defaultdict[int, float] = defaultdict(float)
        self._channels: defaultdict[object, float] = defaultdict(float)
        self._events: dict[int, float] = {}
        self._queue: deque[float] = deque([0.0] * _QUEUE_DEPTH, _QUEUE_DEPTH)

    @property
    def end(self) -> float:
        """When all that was queued so far is done."""
        return max([self._host, *self._streams.values()])

    def play(self, step: list[Work]) -> None:
        do, launch = self._do, self._launch
        for work in step:
            if type(work.entry) is Launch:  # Nearly all are, so this is where a comparison of cards spends its time.
                launch(work.entry.context.stream, work.price)
            else:
                do(work)

    def place(self, step: list[Work]) -> list[Placed]:
        """Play it, and say when each thing happened."""
        placed = []
        for work in step:
            before = self._host
            start, end = self._do(work)
            placed.append(Placed(work, before, self._host, start, end))
        return placed

    def _do(self, work: Work) -> tuple[float, float]:
        entry, price = work
        if type(entry) is Launch:
            return self._launch(entry.context.stream, price)
        if type(entry) is Sync:
            self._host = max(self._host, self._awaited(entry))
        self._host += price.host_seconds * (self._scale.loader if type(entry) is LoaderWait else self._scale.host)
        if type(entry) is Collective:
            return self._communicate(entry, price.seconds * self._scale.communication)
        if type(entry) is Copy:
            return self._copy(entry, price.seconds * self._scale.copies)
        if type(entry) is StreamEvent:
            self._order(entry)
        return self._host, self._host

    def _launch(self, stream: int, price: Price) -> tuple[float, float]:
        scale, streams = self._scale, self._streams
        seconds = price.seconds * (scale.unknown_kernels if price.family == UNKNOWN else scale.kernels)
        ready, room, free = self._host + price.host_seconds * scale.host, self._queue[0], streams[stream]
        host = self._host = ready if ready > room else room  # Twice as fast as with `max`.
        start = host if host > free else free
        end = streams[stream] = start + seconds
        self._queue.append(end)
        if stream != self._main:
            streams[self._main] += seconds
        return start, end

    def _communicate(self, collective: Collective, seconds: float) -> tuple[float, float]:
        if collective.group.backend != "nccl":
            self._host += seconds
            return self._host, self._host
        stream = collective.context.stream
        if stream != self._main:
            self._streams[self._main] += seconds * _CONTENTION
        # One communicator runs one collective at a time, whichever stream it is on.
        return self._transfer(stream, (collective.group, collective.peer), seconds)

    def _copy(self, copy: Copy, seconds: float) -> tuple[float, float]:
        start, end = self._transfer(copy.context.stream, copy.to_device, seconds)
        if not copy.pinned and not (copy.to_device and copy.size_bytes <= _LARGEST_QUEUED_COPY_BYTES):
            self._host = end
        return start, end

    def _transfer(self, stream: int, channel: object, seconds: float) -> tuple[float, float]:
        start = max(self._host, self._streams[stream], self._channels[channel])
        self._streams[stream] = self._channels[channel] = start + seconds
        return start, start + seconds

    def _order(self, event: StreamEvent) -> None:
        if event.action == "record":
            self._events[event.event] = max(self._host, self._streams[event.stream])
        else:
            self._streams[event.stream] = max(self._streams[event.stream], self._events.get(event.event, 0))

    def _awaited(self, sync: Sync) -> float:
        if sync.event is not None:
            return self._events.get(sync.event, 0)
        return self.end if sync.stream is None else self._streams[sync.stream]


def warmed_up(steps: list[list[Work]], scale: Scale) -> Timeline:
    """A timeline in which the host is as far ahead of the device as it is in a steady step."""
    busy: Counter[int] = Counter()
    for entry, price in steps[0]:
        if type(entry) is Launch:
            busy[entry.context.stream] += price.seconds  # type: ignore[assignment]
    timeline = Timeline(max(busy, key=busy.__getitem__, default=0), scale)
    timeline.play(steps[0])
    return timeline


def mean_step_seconds(steps: list[list[Work]], scale: Scale) -> float:
    timeline = warmed_up(steps, scale)
    start = timeline.end
    for step in steps:
        timeline.play(step)
    return (timeline.end - start) / len(steps)
