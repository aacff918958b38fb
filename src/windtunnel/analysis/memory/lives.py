"""Each allocation from its start to its end, and the peak that they would have at other sizes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from windtunnel.core.trace.entries import Alloc, Entry, Free, Launch, Role, Tag, Use
from windtunnel.core.trace.shared import Context, Kernel


@dataclass(eq=False, slots=True)
class Life:
    id: int
    use: Use
    context: Context
    size_bytes: int
    start: int
    end: int
    """Positions in the trace. What is never freed ends after the last entry."""
    module: str
    """That owns it, if it has a role. Else the one that made it."""
    kernel: Kernel | None = None
    """That wrote it first, where one did at once."""
    role: Role | None = None

    def spans(self, position: int) -> bool:
        return self.start <= position < self.end


def list_lives(entries: Sequence[Entry]) -> list[Life]:
    lives: dict[int, Life] = {}
    unwritten: list[Life] = []
    for position, entry in enumerate(entries):
        if type(entry) is Alloc and entry.outcome != "refused":
            context, size = entry.context, entry.size_bytes
            lives[entry.id] = Life(entry.id, entry.use, context, size, position, len(entries), context.module)
            if entry.use != "workspace":
                unwritten.append(lives[entry.id])
        elif type(entry) is Launch:
            for each in unwritten:
                is_its = each.context is entry.context or _line(each.context) == _line(entry.context)
                each.kernel = entry.kernel if is_its else None
            unwritten.clear()
        elif type(entry) is Free and entry.id in lives:
            lives[entry.id].end = position
        elif type(entry) is Tag and (life := lives.get(entry.id)) and not life.role:
            life.role, life.module = entry.role, entry.module
    return list(lives.values())


def find_peak(
    lives: Sequence[Life], resize: Callable[[Life], float] = lambda _: 1, starts: Mapping[Life, int] | None = None
) -> tuple[int, int]:
    """The most bytes alive at once, and a position at which they are. `starts` moves the beginnings of some."""
    changes: Counter[int] = Counter()
    for life in lives:
        size = round(life.size_bytes * resize(life))
        changes[starts.get(life, life.start) if starts else life.start] += size
        changes[life.end] -= size
    positions = sorted(changes)
    return max(zip(accumulate(changes[each] for each in positions), positions, strict=True), default=(0, 0))


def _line(context: Context) -> object:
    """A cast allocates and then copies, and the two have contexts that are equal only in what they say."""
    return context.phase, context.module, context.stack and (context.stack.file, context.stack.line)
