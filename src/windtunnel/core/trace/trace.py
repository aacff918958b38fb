"""One process's trace, with the indexes that its analyses share."""

from collections import defaultdict
from functools import cached_property
from typing import TypeVar, cast

from .entries import Entry
from .steps import Steps, find_steps

E = TypeVar("E")


class Trace(tuple[Entry, ...]):
    """The entries in the order in which they happened. An entry's position in it stands for that moment."""

    @cached_property
    def steps(self) -> Steps:
        return find_steps(self)

    @property
    def steady_steps(self) -> list[tuple[Entry, ...]]:
        """The entries of each step that is like those to come."""
        return [self[span.start : span.stop] for span in self.steps.steady_spans]

    def positions(self, kind: type) -> list[int]:
        return self._positions.get(kind, [])

    def of(self, kind: type[E]) -> list[E]:
        """All entries of one type."""
        return cast(list[E], [self[position] for position in self.positions(kind)])

    def last(self, kind: type[E]) -> E | None:
        positions = self.positions(kind)
        return cast(E, self[positions[-1]]) if positions else None

    @cached_property
    def _positions(self) -> dict[type, list[int]]:
        positions = defaultdict(list)
        for position, entry in enumerate(self):
            positions[type(entry)].append(position)
        return dict(positions)
