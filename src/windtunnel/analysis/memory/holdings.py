"""What each block turns out to hold."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from windtunnel.analysis.memory.lives import Life
from windtunnel.analysis.memory.replay import Replay
from windtunnel.core.trace.entries import BackwardBegins, Entry
from windtunnel.core.trace.steps import Steps


class Holding(NamedTuple):
    life: Life
    size_bytes: int
    """After the allocator's rounding."""
    category: str


def holdings(
    entries: Sequence[Entry], lives: Sequence[Life], steps: Steps, played: Replay, span: range
) -> Iterator[Holding]:
    """The blocks that are alive at some position of the span."""
    backwards = [position for position, entry in enumerate(entries) if type(entry) is BackwardBegins]
    for life in lives:
        if life.start < span.stop and life.end > span.start and life.id in played.block_bytes:
            category = life.role or _categorise(life, steps, backwards, is_freed=life.end < len(entries))
            yield Holding(life, played.block_bytes[life.id], category)


def _categorise(life: Life, steps: Steps, backwards: list[int], *, is_freed: bool) -> str:
    context = life.context
    if life.use != "tensor":
        return "other" if life.use == "workspace" else "temporaries"
    is_from_set_up = not is_freed and not context.module and steps.number_at(life.start) == 1
    if is_from_set_up or _count_within(steps.ends, life) > 1:
        return "other"
    if context.phase != "forward":
        return "activations" if context.phase == "recompute" else "temporaries"
    is_inference = bool(context.module) and not (context.grad_enabled and backwards)
    return "activations" if is_inference or _count_within(backwards, life) else "temporaries"


def _count_within(positions: list[int], life: Life) -> int:
    return bisect_left(positions, life.end) - bisect_left(positions, life.start)
