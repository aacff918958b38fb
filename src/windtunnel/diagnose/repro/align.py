"""Pairing the records of two logs, though one run may have done a little more than the other."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from windtunnel.diagnose.repro.records import Record, Site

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
