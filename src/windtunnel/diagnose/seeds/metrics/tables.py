"""Samples in a CSV or TSV file."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from windtunnel.diagnose.seeds.metrics.samples import NoMetricError, Sample
from windtunnel.diagnose.seeds.metrics.values import BLANKS, cell_sample

_DELIMITERS = "\t;,"
_OPENING_LINES = 50


def table_samples(lines: Iterable[str]) -> Iterator[Sample]:
    """Each column is a series. A table of two columns is also read as rows of name and value."""
    lines = (line for line in lines if line.strip(_DELIMITERS + " ") and not line.startswith(("#", "sep=", "```")))
    opening = list(islice(lines, _OPENING_LINES))
    try:
        # A decimal comma may stand in most rows of a file that tabs or semicolons divide, so those come first.
        delimiter = next((mark for mark in _DELIMITERS if _width(opening, mark) > 1), ",")
        rows = csv.reader(chain(opening, lines), delimiter=delimiter, skipinitialspace=True)
        yield from _row_samples(rows, _width(opening, delimiter))
    except csv.Error as error:
        raise NoMetricError(f"its table cannot be read: {error}") from None


def _width(lines: list[str], delimiter: str) -> int:
    widths = sorted(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    return widths[len(widths) // 2] if widths else 0


def _row_samples(rows: Iterable[list[str]], width: int) -> Iterator[Sample]:
    header: list[str] = []
    filled_before: set[str] = set()
    for row in rows:
        cells = [cell.strip() for cell in row]
        if pair := _name_and_value(cells):
            yield pair
        if not header or cells == header:
            is_title = sum(map(bool, cells)) < min(width, 2)
            header = [] if is_title or pair else cells
        elif any(cells[len(header) :]):
            problem = "the row has more cells than the header"
            yield from (Sample(name, None, ",".join(cells)[:100], problem) for name in header)
        else:
            filled = {name: cell for name, cell in zip(header, cells, strict=False) if cell.lower() not in BLANKS}
            yield from (_cell(name, cell) for name, cell in filled.items())
            # pandas saves NaN as a blank. Lightning's blanks come with another column filled, and mean nothing.
            if filled.keys() < filled_before:
                yield from (Sample(name, None, f"{name}: a blank") for name in filled_before - filled.keys())
            filled_before = set(filled)


def _name_and_value(cells: list[str]) -> Sample | None:
    is_pair = len(cells) == 2 and cell_sample("", cells[0], "") is None
    return cell_sample(cells[0], cells[1], ": ".join(cells)) if is_pair else None


def _cell(name: str, cell: str) -> Sample:
    text = f"{name}: {cell[:100]}"
    return cell_sample(name, cell, text) or Sample(name, None, text, "the cell is not a number")
