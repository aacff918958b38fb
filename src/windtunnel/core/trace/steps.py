"""Which of a trace's marks are its steps."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .entries import Alloc, BackwardBegins, Entry, Launch, StepEnds, StepKind

_ONE_OFF_RATIO = 1.5


@dataclass(frozen=True)
class Steps:
    kind: StepKind | None
    ends: list[int]
    """The position in the trace at which each step ends."""

    def number_at(self, position: int) -> int:
        """The step that an entry belongs to, counted from 1. Set-up belongs to the first."""
        return bisect_left(self.ends, position) + 1

    @property
    def steady_spans(self) -> list[range]:
        """The positions of each step after the first, which also builds the model and the optimizer's state."""
        spans = [range(start, end) for start, end in zip(self.ends, self.ends[1:], strict=False)]
        # `if step % 500 == 0: evaluate()` also runs after the very first update, and so lands in the second step.
        is_one_off = len(spans) > 2 and len(spans[0]) > _ONE_OFF_RATIO * max(map(len, spans[1:]))
        return spans[is_one_off:]


def find_steps(entries: Sequence[Entry]) -> Steps:
    """Updates if an optimizer began one, else backward passes, else the calls of the busiest outermost module."""
    marks: dict[StepEnds, list[int]] = {}
    work: Counter[StepEnds] = Counter()
    begun: set[StepKind] = set()
    launches = 0
    for position, entry in enumerate(entries):
        if type(entry) is Launch:
            launches += 1
        elif type(entry) is Alloc and entry.context.phase == "optimizer":
            begun.add("optimizer")
        elif type(entry) is BackwardBegins:
            begun.add("backward")
        elif type(entry) is StepEnds:
            begun.add(entry.kind)
            marks.setdefault(entry, []).append(position)
            work[entry] += launches
            launches = 0
    for kind in ("optimizer", "backward"):
        if kind in begun:
            return Steps(kind, marks.get(StepEnds(kind), []))
    if not marks:
        return Steps(None, [])
    return Steps("forward", marks[max(marks, key=lambda mark: (len(marks[mark]) > 1, work[mark]))])
