"""The table of rental prices. docs/cost.md describes its columns."""

from functools import cache
from typing import NamedTuple

from windtunnel.core.hardware.tables import read_table


class Offer(NamedTuple):
    """What one provider asks for one GPU, with its share of the machine."""

    gpu: str
    provider: str
    usd_per_gpu_hour: float
    is_spot: bool
    date: str | None
    """ISO. None where the source does not say when it looked."""
    source: str


@cache
def listed_offers() -> tuple[Offer, ...]:
    sources = {row["key"]: row["source"] for row in read_table("price_sources")}
    return tuple(
        Offer(row["gpu"], row["provider"], float(row[column]), is_spot, row["date"] or None, sources[row["source"]])
        for row in read_table("prices")
        for column, is_spot in (("usd_per_gpu_hour", False), ("spot_usd_per_gpu_hour", True))
        if row[column]
    )
