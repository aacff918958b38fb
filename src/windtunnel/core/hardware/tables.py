"""The CSV files under `data`."""

import csv
from functools import cache
from pathlib import Path

Row = dict[str, str]


@cache
def read_table(name: str) -> list[Row]:
    with (Path(__file__).parent / "data" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
