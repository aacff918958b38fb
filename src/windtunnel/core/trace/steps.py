"""What a step is, and which of a trace's marks are its steps."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .entries import Alloc, BackwardBegins, Entry, Launch, StepEnds, StepKind

_KINDS = ("forward", "backward", "optimizer")
_ONE_OFF_RATIO = 1.5


def nearness_to_training(kind: str | None) -> int:
    """For choosing among processes by the kind of their steps. It is 0 for none."""
    return 0 if kind is None else _KINDS.index(kind) + 1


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


class StepCounter:
    """The one definition of a step, for a run under way and for its trace.

    Steps are updates if an optimizer has begun one, else backward passes, else the calls of the busiest module that is
    called again and again. Which it is can change as the run goes on.
    """

    def __init__(self) -> None:
        self.counts: Counter[StepEnds] = Counter()
        self._work: Counter[StepEnds] = Counter()
        self.step: StepEnds | None = None
        """The mark that ends a step, as far as can be told by now."""

    def begin(self, mark: StepEnds) -> None:
        """A run that fails in its first update has no steps, however many backward passes came before."""
        self.step = max(self.step or mark, mark, key=self._rank)

    def add(self, mark: StepEnds, work: int) -> None:
        self.counts[mark] += 1
        self._work[mark] += work
        self.begin(mark)

    def _rank(self, mark: StepEnds) -> tuple[int, bool, int, int]:
        return _KINDS.index(mark.kind), self.counts[mark] > 1, self._work[mark], -mark.owner


def find_steps(entries: Sequence[Entry]) -> Steps:
    """The steps of a trace. A mark's work is the kernels since the mark before it."""
    positions: dict[StepEnds, list[int]] = {}
    counter, launches = StepCounter(), 0
    for position, entry in enumerate(entries):
        if type(entry) is Launch:
            launches += 1
        elif type(entry) is Alloc and entry.context.phase == "optimizer":
            counter.begin(StepEnds("optimizer"))
        elif type(entry) is BackwardBegins:
            counter.begin(StepEnds("backward"))
        elif type(entry) is StepEnds:
            counter.add(entry, launches)
            positions.setdefault(entry, []).append(position)
            launches = 0
    return Steps(counter.step.kind, positions.get(counter.step, [])) if counter.step else Steps(None, [])
