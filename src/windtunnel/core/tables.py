"""The CSV tables that ship in the package's `data` folders."""

import csv
from functools import cache
from pathlib import Path

Row = dict[str, str]


@cache
def read_table(beside: str, name: str) -> list[Row]:
    """The rows of `data/NAME.csv` beside a module's `__file__`. A line that starts with `#` is a comment."""
    lines = (Path(beside).parent / "data" / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))
