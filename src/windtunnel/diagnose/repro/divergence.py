"""Where two runs diverge: the first result that differs, the operator where that began, and its size."""

import itertools
import math
import struct
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

from windtunnel.core.paths import place
from windtunnel.core.results.repro import Divergence, LossGap, Size
from windtunnel.diagnose.repro.records import LEARNED, PARTIAL, Record, Run, Site

Pair = tuple[Record | None, Record | None]


def align(first: Iterator[Record], second: Iterator[Record], step_kind: str | None) -> Iterator[Pair]:
    """In the second log's order. Logs in step need no memory; from a mismatch on, the rest of that step is held."""
    for one, other in itertools.zip_longest(first, second):
        if one is not None and other is not None and one.site == other.site:
            yield one, other
        else:
            yield from _match(_rest_of_step(one, first, step_kind), _rest_of_step(other, second, step_kind))


def _rest_of_step(start: Record | None, log: Iterator[Record], step_kind: str | None) -> Iterator[Record]:
    for record in itertools.chain([start] if start else [], log):
        yield record
        if record.site.role == "step" and record.site.operator == step_kind:
            return


def _match(first: Iterator[Record], second: Iterator[Record]) -> Iterator[Pair]:
    """The n-th record of a site goes with the n-th of the same site."""
    waiting: defaultdict[Site, deque[Record]] = defaultdict(deque)
    for record in first:
        waiting[record.site].append(record)
    end: list[Pair] = []
    for record in second:
        pair = (waiting[record.site].popleft() if waiting[record.site] else None, record)
        if record.site.role == "step":
            end.append(pair)
        else:
            yield pair
    yield from ((record, None) for record in sorted(itertools.chain.from_iterable(waiting.values())))
    yield from end


_FORMATS = {
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "f",
    "complex128": "d",
    "bool": "B",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
}
_GROWTH_POINTS = 6


def decode(dtype: str, sample: bytes) -> list[float]:
    """Nothing for a dtype that we cannot read."""
    if dtype == "bfloat16":  # The upper half of a float32.
        dtype, sample = "float32", b"".join(b"\0\0" + sample[at : at + 2] for at in range(0, len(sample), 2))
    if dtype not in _FORMATS or len(sample) % struct.calcsize(_FORMATS[dtype]):
        return []
    return [float(value) for (value,) in struct.iter_unpack("<" + _FORMATS[dtype], sample)]


def absolute_gap(first: float, second: float) -> float:
    """Two NaNs are equal, and a NaN is infinitely far from a number."""
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    return math.inf if math.isnan(first - second) else abs(first - second)


def largest(values: Sequence[float]) -> float:
    return max((abs(value) for value in values if math.isfinite(value)), default=0.0)


def measure(first: Sequence[float], second: Sequence[float]) -> Size | None:
    """None where the samples show nothing."""
    gaps = list(map(absolute_gap, first, second))
    if len(first) != len(second) or not any(gaps):
        return None
    return Size(
        absolute=max(gaps),
        relative=max(gaps) / (largest([*first, *second]) or 1.0),
        differing_values=sum(map(bool, gaps)),
        compared_values=len(gaps),
    )


def loss_growth(first: Sequence[float], second: Sequence[float], first_step: int = 1) -> list[LossGap]:
    pairs = list(zip(first, second, strict=False))
    start = next((number for number, pair in enumerate(pairs) if absolute_gap(*pair)), None)
    if start is None:
        return []
    span = len(pairs) - start
    chosen = sorted({start + round(span ** (point / (_GROWTH_POINTS - 1))) - 1 for point in range(_GROWTH_POINTS)})
    return [
        LossGap(step=at + first_step, first=a, second=b, relative=absolute_gap(a, b) / (largest([a, b]) or 1.0))
        for at in chosen
        for a, b in [pairs[at]]
    ]


# Where two runs diverge: the first result that differs, traced back to the operator where the difference began.
# Only results count: losses, weights, and what the script reads from its model. So garbage in a buffer that nobody
# reads, or a timing that is only logged, differs without being a difference.

Reach = Literal["loss", "weights", "output", "read", "steps"]
_RESULTS = {"loss", "weights", "output", "read", "peek", "batch"}


class Origin(NamedTuple):
    """A record that differs though none of its inputs was seen to."""

    step: int
    record: Record
    twin: Record | None
    """The other run's, unless that never came here."""


class _Taint(NamedTuple):
    origin: Origin
    is_computed: bool
    """Whether it has passed through a module or a random draw, as a logged timing does not."""


@dataclass(frozen=True)
class Mismatch:
    process: str
    reaches: Reach
    step: int
    position: int
    """Of the result that differs."""
    origin: Origin | None
    is_computed: bool = True
    worker: tuple[str, Origin] | None = None
    """Where the difference began inside a worker, if it arrived from one."""

    @property
    def site(self) -> Site | None:
        origin = self.worker[1] if self.worker else self.origin
        return origin.record.site if origin else None

    @property
    def has_same_inputs(self) -> bool:
        if self.origin is None or self.origin.twin is None:
            return False
        record, twin = self.origin.record, self.origin.twin
        return record.site.role == "compute" and bool(record.inputs) and record.inputs_digest == twin.inputs_digest

    def is_past(self, earlier: "Mismatch") -> bool:
        """Whether the earlier difference has gone, and this is another. A race may come later at the same place."""
        if (self.reaches == "read") != (earlier.reaches == "read"):
            return self.reaches == "read"
        return self.site != earlier.site and self._began() >= earlier._began()

    def _began(self) -> tuple[int, int]:
        return (self.origin.step, self.origin.record.position) if self.origin else (self.step, self.position)


def find_mismatch(first: Run, second: Run) -> Mismatch | None:
    trainers = sorted({*first.trainers, *second.trainers})
    leaders = [name for name in second.processes if name == "main" or not (trainers or "." in name)]
    found = [mismatch for name in {*trainers, *leaders} if (mismatch := _in_process(first, second, name))]
    mismatch = min(found, key=_priority, default=None)
    if mismatch and mismatch.site and mismatch.site.role == "input":
        return replace(mismatch, worker=_in_workers(first, second, mismatch.process))
    return mismatch


def _priority(mismatch: Mismatch) -> tuple[object, ...]:
    """A rank's own loss differs before the weights that the others get from it."""
    came_from_elsewhere = mismatch.site is None or mismatch.site.role == "input"
    return mismatch.reaches == "read", mismatch.step, mismatch.reaches != "loss", came_from_elsewhere, mismatch.process


def _in_process(first: Run, second: Run, process: str) -> Mismatch | None:
    """A difference in training goes before one in what was only read, however early that came."""
    kind = second.step_kind or first.step_kind
    is_training = kind in ("optimizer", "backward")
    tracer, read = _Tracer(), None
    for one, other in align(first.records(process), second.records(process), kind):
        record = cast(Record, other or one)
        role, taint = record.site.role, tracer.follow(one, other, kind)
        if role == "step" and record.site.operator == kind and not (one and other):
            return Mismatch(process, "steps", tracer.step, record.position, None)
        if taint is None:
            continue
        if role in ("loss", "weights") or (role == "output" and not is_training):
            if one and other:
                return Mismatch(process, cast(Reach, role), tracer.step, record.position, taint.origin)
            return Mismatch(process, "steps", tracer.step, record.position, None)
        counts = role == "read" and one and other and (record.flags & LEARNED or not is_training)
        if counts and (read is None or (taint.is_computed and not read.is_computed)):
            read = Mismatch(process, "read", tracer.step, record.position, *taint)
    return _in_losses(first, second, process) or read


def _in_losses(first: Run, second: Run, process: str) -> Mismatch | None:
    """Of training on another thread, the losses are all that is seen."""
    if second.notes["other-thread"] and process in second.trainers:
        for step, (one, other) in enumerate(zip(first.steps(process), second.steps(process), strict=False), 1):
            if any(map(absolute_gap, one["losses"], other["losses"])):
                return Mismatch(process, "loss", step, sys.maxsize, None)
    return None


def _in_workers(first: Run, second: Run, process: str) -> tuple[str, Origin] | None:
    for name in sorted((name for name in second.processes if name.startswith(f"{process}.")), key=_in_start_order):
        tracer = _Tracer()
        for one, other in align(first.records(name), second.records(name), None):
            taint = tracer.follow(one, other, None)
            if taint and one and other and other.site.role == "batch":
                return name, taint.origin
    return None


def _in_start_order(name: str) -> tuple[int, str]:
    return len(name), name


class _Tracer:
    """Carries each difference forward through the second run's data flow."""

    def __init__(self) -> None:
        self.step = 1
        self._taints: dict[int, _Taint] = {}
        self._escaped: _Taint | None = None

    def follow(self, twin: Record | None, record: Record | None, step_kind: str | None) -> _Taint | None:
        """The taint of a record that differs, else None."""
        if record is None:
            return _Taint(Origin(self.step, twin, None), False) if twin else None
        site = record.site
        if site.role == "step":
            self.step += site.operator == step_kind and twin is not None
            return None
        if twin and (twin.digest, twin.shape) == (record.digest, record.shape):
            if record.flags & PARTIAL and record.inputs[0] in self._taints:
                self._taints[record.position] = self._taints[record.inputs[0]]
            return None
        taint = self._trace(record, twin)
        if site.role not in _RESULTS:
            self._taints[record.position] = taint
        elif taint.origin.record.site.role == "random":
            self._escaped = taint
        return taint

    def _trace(self, record: Record, twin: Record | None) -> _Taint:
        inherited = [self._taints[position] for position in record.inputs if position in self._taints]
        site = record.site
        is_computed = site.role == "random" or bool(site.module) or any(taint.is_computed for taint in inherited)
        if inherited:
            # Garbage is often beside the point: the rest of a buffer that was only partly filled.
            origins = [taint.origin for taint in inherited]
            return _Taint(min(origins, key=lambda o: (o.record.site.role == "empty", o.record.position)), is_computed)
        # A random number that left as a Python value, such as a sampler's order, may be what comes back in here.
        is_fed_from_python = site.role == "input" or twin is None or twin.inputs_digest != record.inputs_digest
        if self._escaped and is_fed_from_python and site.role not in ("random", "empty"):
            return self._escaped
        return _Taint(Origin(self.step, record, twin), is_computed)


def summarise(mismatch: Mismatch | None) -> str:
    if mismatch is None:
        return "The runs agree."
    site = mismatch.site
    where = f", at {place(site.file, site.line, is_brief=True)}" if site and site.file else ""
    return f"{'What is read differs' if mismatch.reaches == 'read' else 'The runs diverge'}{where}."


def describe(mismatch: Mismatch, first: Run, second: Run) -> Divergence:
    losses = [[sum(step["losses"]) for step in run.steps(mismatch.process)] for run in (first, second)]
    last_step = max(*map(len, losses), 1)
    step = min(mismatch.origin.step if mismatch.origin else mismatch.step, last_step)
    growth = loss_growth(losses[0], losses[1])
    bare = Divergence(step=step, process=mismatch.process, reaches=mismatch.reaches, loss_growth=growth)
    if mismatch.origin is None:
        return bare
    process, (_, record, twin) = mismatch.worker or (mismatch.process, mismatch.origin)
    site = record.site
    return Divergence(
        step=step,
        operator="input" if site.role == "input" else site.operator,
        file=site.file,
        line=site.line,
        module=site.module,
        backward=site.backward,
        process=process,
        device=site.device,
        dtype=record.dtype,
        shape=record.shape,
        same_inputs=mismatch.has_same_inputs,
        size=twin and measure(decode(twin.dtype, twin.sample), decode(record.dtype, record.sample)),
        reaches=mismatch.reaches,
        loss_growth=growth,
    )
