"""Memory through one step, by category."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from windtunnel.analysis.memory.assess import usable_bytes
from windtunnel.analysis.memory.holdings import holdings
from windtunnel.analysis.memory.lives import list_lives
from windtunnel.analysis.memory.replay import replay
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.run import Categories, Sample
from windtunnel.core.trace.entries import Alloc, Entry
from windtunnel.core.trace.steps import Steps

_SAMPLES = 240


def profile_step(entries: Sequence[Entry], steps: Steps, gpu: Gpu) -> list[Sample]:
    """Of the step that holds the peak. Its allocations fall into equal stretches, and each gives its fullest moment."""
    played = replay(entries, usable_bytes(gpu), gpu.capacity_bytes)
    bounds, step = [0, *steps.ends, len(entries)], steps.number_at(played.peak_position)
    span = range(bounds[step - 1], bounds[step])
    held: Counter[str] = Counter()
    changes: defaultdict[int, list[tuple[str, int]]] = defaultdict(list)
    for each in holdings(entries, list_lives(entries), steps, played, span):
        changes[max(each.life.start, span.start)].append((f"{each.category}_bytes", each.size_bytes))
        changes[each.life.end].append((f"{each.category}_bytes", -each.size_bytes))
    count = sum(type(entries[position]) is Alloc for position in span)
    fullest: dict[int, tuple[int, Sample]] = {}
    seen = 0
    for position in span:
        for category, size in changes.get(position, ()):
            held[category] += size
        if type(entry := entries[position]) is Alloc:
            stretch, seen = seen * _SAMPLES // count, seen + 1
            if held.total() > fullest.get(stretch, (-1,))[0]:
                fullest[stretch] = held.total(), Sample(phase=entry.context.phase, by_category=Categories(**held))
    return [sample for _, sample in fullest.values()]
