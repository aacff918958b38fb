"""What cards of one compute capability have in common, after NVIDIA's architecture whitepapers."""

import csv
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec


class Architecture(msgspec.Struct, frozen=True):
    since: str
    """The first compute capability that it covers."""
    name: str
    year: int
    chip: Literal["compute", "graphics"]
    """Compute chips have HBM, and graphics chips GDDR."""
    matrix_unit: Literal["none", "warp", "asynchronous"]
    """How its Tensor Cores are driven: by `mma.sync`, or by the newer instructions that run beside the warps."""
    fp32_lanes_per_sm: int
    l2_kib_per_sm: int


def architecture_of(capability: tuple[int, int]) -> Architecture:
    """A capability that the table lacks is taken for the nearest one before it."""
    table = _table()
    return next((each for each in reversed(table) if tuple(map(int, each.since.split("."))) <= capability), table[0])


@cache
def _table() -> list[Architecture]:
    with (Path(__file__).parent / "data" / "architectures.csv").open(encoding="utf-8", newline="") as file:
        return msgspec.convert(list(csv.DictReader(file)), list[Architecture], strict=False)
