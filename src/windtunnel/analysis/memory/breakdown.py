"""Who holds the memory at the peak: by category, by module and by source line."""

from collections import Counter
from collections.abc import Sequence

from windtunnel.analysis.memory.holdings import holdings
from windtunnel.analysis.memory.lives import Life
from windtunnel.analysis.memory.replay import Replay
from windtunnel.core.results.run import Categories, LineShare, ModuleShare
from windtunnel.core.trace.entries import Entry
from windtunnel.core.trace.modules import without_indices
from windtunnel.core.trace.steps import Steps

_LISTED = 20


def break_down(
    entries: Sequence[Entry], lives: Sequence[Life], steps: Steps, played: Replay
) -> tuple[Categories, list[ModuleShare], list[LineShare]]:
    categories: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    lines: Counter[tuple[str | None, int | None]] = Counter()
    for each in holdings(entries, lives, steps, played, range(played.peak_position, played.peak_position + 1)):
        categories[f"{each.category}_bytes"] += each.size_bytes
        modules[without_indices(each.life.module)] += each.size_bytes
        lines[each.life.context.source()] += each.size_bytes
    cache = played.allocator.peak_reserved_bytes - played.allocator.peak_allocated_bytes
    return (
        Categories(**categories, cache_bytes=cache),
        [ModuleShare(module=module, size_bytes=size) for module, size in modules.most_common(_LISTED)],
        [LineShare(file=file, line=line, size_bytes=size) for (file, line), size in lines.most_common(_LISTED)],
    )
