"""Today's prices, from the catalogs that gpuhunt downloads."""

import datetime
import logging
import os
import socket
from collections.abc import Iterable
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import find_gpu
from windtunnel.core.hardware.prices import Offer
from windtunnel.core.units.numbers import GIB

_TIMEOUT_SECONDS = 30
# gpuhunt's name for a card, and for the two that come in two sizes, its memory. `{}` is the form.
_CARDS = {
    "T4": "t4", "L4": "l4", "L40S": "l40s", "A10": "a10", "A10G": "a10g", "A30": "a30", "A40": "a40",
    "A6000": "rtx-a6000", "RTX6000Ada": "rtx-6000-ada", "RTX3090": "rtx-3090", "RTX4090": "rtx-4090",
    "RTX5090": "rtx-5090", "H100": "h100-{}", "H100NVL": "h100-nvl", "H200": "h200-sxm", "H200NVL": "h200-nvl",
    "GH200": "gh200-96gb", "B200": "b200", "B300": "b300", "GB200": "gb200", "RTX2080Ti": "rtx-2080-ti",
    "RTXPRO6000": "rtx-pro-6000-server",
}  # fmt: skip
_SIZES = {"A100": (40, 80), "V100": (16, 32)}
# Where a PCIe card does not say so in its instance's name, the provider's series does: Azure's NC.
_PCIE_MARKS = ("pcie", "standard_nc")
# gpuhunt lists these as on demand, but each is rented only as a booked block or as a cluster of machines.
_NOT_ON_DEMAND = {"gcp-dws-calendar-mode", "runpod-cluster"}
# A part of a card, such as Azure's fractional A10 or a MIG slice, is listed under the card's name with less memory.
_LEAST_SHARE_OF_MEMORY = 0.9


def fetch_offers() -> list[Offer]:
    """Each provider's cheapest offer of each card, on demand and spot."""
    cheapest: dict[tuple[str, str, bool], float] = {}
    for item in _query():
        if item.price > 0 and _NOT_ON_DEMAND.isdisjoint(item.flags) and (card := _card_of(item)):
            key, rate = (card, item.provider, bool(item.spot)), item.price / item.gpu_count
            cheapest[key] = min(rate, cheapest.get(key, rate))
    if not cheapest:
        raise InputError("--live-prices: gpuhunt listed no card that Windtunnel knows. Leave it out, or give --price.")
    today = datetime.date.today().isoformat()
    return [Offer(card, seller, rate, spot, today, "gpuhunt") for (card, seller, spot), rate in cheapest.items()]


def _query() -> Iterable[Any]:
    try:
        import gpuhunt
    except ImportError:
        raise InputError("--live-prices needs gpuhunt. Install it beside Windtunnel: `pip install gpuhunt`.") from None
    # It logs a traceback for each catalog that it cannot reach, and waits for an answer without end.
    logging.getLogger("gpuhunt").setLevel(logging.CRITICAL)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        # Not `gpuhunt.query`, which would also send any provider's key in the environment to that provider.
        # With a folder of catalogs named it reads only those, yet left alone it downloads the others first.
        catalog = gpuhunt.Catalog(auto_reload="GPUHUNT_CATALOG_DIR" not in os.environ)
        return list(catalog.query(min_gpu_count=1))
    except Exception as error:
        cause = error.__cause__ or error
        raise InputError(f"--live-prices: gpuhunt failed: {cause}. Leave it out to use the listed prices.") from None
    finally:
        socket.setdefaulttimeout(timeout)


def _card_of(item: Any) -> str | None:
    name, memory_gb = item.gpu_name, item.gpu_memory or 0
    form = "pcie" if any(mark in item.instance_name.lower() for mark in _PCIE_MARKS) else "sxm"
    if name in _SIZES:
        size = next((size for size in _SIZES[name] if abs(memory_gb - size) < 2), None)
        return f"{name.lower()}-{form}-{size}gb" if size else None
    card = find_gpu(_CARDS[name].format(form)) if name in _CARDS else None
    return card.id if card and memory_gb * GIB >= _LEAST_SHARE_OF_MEMORY * card.capacity_bytes else None
