"""Memory that piles up from step to step."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from windtunnel.analysis.memory.lives import Life
from windtunnel.core.allocator.settings import MIN_BLOCK_BYTES, round_up
from windtunnel.core.results.run import Growth
from windtunnel.core.trace.growth import WINDOW_STEPS, growth_per_step
from windtunnel.core.trace.shared import Context
from windtunnel.core.trace.steps import Steps


def find_growth(lives: Sequence[Life], steps: Steps, room_bytes: int, failed_step: int | None) -> Growth | None:
    """`room_bytes` is what the card has to spare at the end of the trace."""
    held = _held_at_ends(lives, steps.ends[1:][-WINDOW_STEPS:])
    rate = growth_per_step([sum(each.values()) for each in held])
    if not rate:
        return None
    by_line: Counter[tuple[str | None, int | None]] = Counter()
    for context, size in held[-1].items():
        by_line[context.source()] += size
    for context, size in held[0].items():
        by_line[context.source()] -= size
    (file, line), _ = by_line.most_common(1)[0]
    overflow_step = failed_step or len(steps.ends) + int(max(room_bytes, 0) / rate) + 1
    return Growth(bytes_per_step=round(rate), overflow_step=overflow_step, file=file, line=line)


def _held_at_ends(lives: Sequence[Life], ends: list[int]) -> list[Counter[Context]]:
    held: list[Counter[Context]] = [Counter() for _ in ends]
    for life in lives:
        for each in held[bisect_right(ends, life.start) : bisect_right(ends, life.end)]:
            each[life.context] += round_up(life.size_bytes, MIN_BLOCK_BYTES)
    return held
