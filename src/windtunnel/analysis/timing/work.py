"""The entries of a step that take time or order it, each with its price."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast, get_args

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.families import Price, price
from windtunnel.analysis.timing.transfers import collective_seconds, copy_seconds
from windtunnel.core.hardware.links import Interconnect
from windtunnel.core.trace.entries import BackwardBegins, Collective, Copy, Entry, Launch, LoaderWait, StreamEvent, Sync
from windtunnel.core.trace.shared import Kernel

Timed = Launch | Copy | Collective | Sync | StreamEvent | LoaderWait | BackwardBegins

_TIMED = frozenset(get_args(Timed))
_HOST_SECONDS = {
    Copy: 12e-6,
    Collective: 40e-6,
    Sync: 8e-6,  # Once the device is done, for the thread to wake.
    StreamEvent: 4e-6,
    BackwardBegins: 100e-6,  # To hand over to autograd's thread.
}


class Work(NamedTuple):
    entry: Timed
    price: Price


def price_steps(
    entries: Sequence[Entry], spans: list[range], card: Card, interconnect: Interconnect
) -> list[list[Work]]:
    timed = [[each for each in entries[span.start : span.stop] if type(each) in _TIMED] for span in spans]
    steps = cast(list[list[Timed]], timed)
    prices = _price_kernels(Counter(each.kernel for step in steps for each in step if type(each) is Launch), card)

    def price_of(entry: Timed) -> Price:
        if type(entry) is Launch:
            return prices[entry.kernel]
        if type(entry) is Copy:
            return Price("copies", copy_seconds(entry, card), _HOST_SECONDS[Copy])
        if type(entry) is Collective:
            return Price("communication", collective_seconds(entry, card, interconnect), _HOST_SECONDS[Collective])
        if type(entry) is LoaderWait:
            return Price("loader", 0, entry.seconds)
        return Price("order", 0, _HOST_SECONDS[type(entry)])

    @cache  # Steps repeat each other's entries.
    def calibrated(entry: Timed) -> Work:
        price, scale = price_of(entry), card.time_scale
        if scale == 1 or type(entry) is LoaderWait:
            return Work(entry, price)
        return Work(entry, price._replace(seconds=price.seconds * scale, host_seconds=price.host_seconds * scale))

    return [list(map(calibrated, step)) for step in steps]


def _price_kernels(counts: Counter[Kernel], card: Card) -> dict[Kernel, Price]:
    """The more of its time a card spends on its Tensor Cores, the lower the clock that its power limit allows."""
    prices = {kernel: price(kernel, card) for kernel in counts}
    hot = [kernel for kernel, each in prices.items() if each.is_arithmetic and each.is_on_tensor_cores]
    if hot and card.is_power_limited:
        hot_seconds, seconds = (sum(prices[each].seconds * counts[each] for each in some) for some in (hot, counts))
        slowdown = 1 + card.fit.jobs.full_duty_slowdown * (hot_seconds / seconds) ** 2
        prices |= {kernel: prices[kernel]._replace(seconds=prices[kernel].seconds * slowdown) for kernel in hot}
    return prices
