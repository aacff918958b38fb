"""One predicted step, event by event."""

from collections.abc import Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.timeline import Placed, Scale, warmed_up
from windtunnel.analysis.timing.work import Timed, price_steps
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.links import Interconnect
from windtunnel.core.results.time import Span
from windtunnel.core.trace.entries import Collective, Copy, Entry, Launch, Sync
from windtunnel.core.trace.shared import Context
from windtunnel.core.trace.steps import Steps
from windtunnel.core.units.numbers import format_bytes

_MOST_SHAPES = 4


def predict_spans(
    entries: Sequence[Entry], steps: Steps, gpu: Gpu, *, interconnect: Interconnect | None = None
) -> list[Span]:
    """The last steady step, from the moment at which the host begins it. Empty where there is none."""
    work = price_steps(entries, steps.steady_spans[-1:], Card.of(gpu), interconnect or Interconnect())
    placed = warmed_up(work, Scale()).place(work[0]) if work else []
    source = cache(Context.source)
    return [span for each in placed for span in _spans(each, placed[0].host_start, source(each.work.entry.context))]


def _spans(placed: Placed, origin: float, source: tuple[str | None, int | None]) -> Iterator[Span]:
    (entry, price), context = placed.work, placed.work.entry.context
    name, shapes = _describe(entry)
    if not name:
        return
    on_host = Span(
        track="host",
        name=name,
        category="wait" if type(entry) is Sync else price.family,
        start_seconds=placed.host_start - origin,
        seconds=placed.host_end - placed.host_start,
        phase=context.phase,
        module=context.module,
        file=source[0],
        line=source[1],
        shapes=shapes,
    )
    yield on_host
    if seconds := placed.device_end - placed.device_start:
        yield replace(
            on_host, track=f"stream {context.stream}", start_seconds=placed.device_start - origin, seconds=seconds
        )


def _describe(entry: Timed) -> tuple[str, str]:
    if type(entry) is Launch:
        inputs = entry.kernel.inputs
        shapes = [f"{each.dtype}{each.shape}" for each in inputs[:_MOST_SHAPES]] + ["..."] * (
            len(inputs) > _MOST_SHAPES
        )
        return entry.kernel.name, ", ".join(shapes)
    if type(entry) is Collective:
        return entry.operation, f"{format_bytes(entry.size_bytes)} over {len(entry.group.ranks):,} ranks"
    if type(entry) is Copy:
        return f"copy to the {'device' if entry.to_device else 'host'}", format_bytes(entry.size_bytes)
    return (f"wait: {entry.cause}" if type(entry) is Sync else ""), ""
