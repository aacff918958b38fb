"""One price for a card, out of the user's own and the providers'."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.prices import Offer, listed_offers
from windtunnel.core.results.common import Finding
from windtunnel.core.results.cost import Price
from windtunnel.core.units.money import format_money

OFFERS_CURRENCY = "USD"


@dataclass(frozen=True)
class PriceBook:
    currency: str = OFFERS_CURRENCY
    given: Mapping[str | None, float] = field(default_factory=dict)
    """By card. Under None, for whichever card is asked about."""
    is_spot: bool = False
    live_offers: Sequence[Offer] = ()

    def price_of(self, gpu: Gpu | None) -> Price | None:
        """The user's price, else the median provider's: the cheapest is often sold out, or one host on a market."""
        given = self.given.get(gpu.id if gpu else None, self.given.get(None))
        if given is not None:
            return Price(per_gpu_hour=given, basis="as given")
        if gpu is None or self.currency != OFFERS_CURRENCY:
            return None
        for offers in (self.live_offers, listed_offers()):
            if matching := [each for each in offers if each.gpu == gpu.id and each.is_spot == self.is_spot]:
                return _typical(matching)
        return None

    def why_none(self, gpu: Gpu | None) -> str:
        if gpu is None:
            return "no card is named"
        if self.currency != OFFERS_CURRENCY:
            return f"the listed prices are in {OFFERS_CURRENCY}, not {self.currency}"
        return f"no {'spot ' * self.is_spot}price is listed for {gpu.id}"


def describe_price(price: Price, currency: str) -> str:
    return f"A GPU-hour costs {format_money(price.per_gpu_hour, currency, 3)}: {price.basis}."


def _typical(offers: list[Offer]) -> Price:
    """`offers` has one for each provider."""
    rates = [each.usd_per_gpu_hour for each in offers]
    low, high = (format_money(each, OFFERS_CURRENCY, 3) for each in (min(rates), max(rates)))
    whose = f"the median of {len(offers)} providers ({low} to {high})" if offers[1:] else f"at {offers[0].provider}"
    dates = sorted({each.date for each in offers if each.date})
    when = [" to ".join(dict.fromkeys(dates[:1] + dates[-1:]))] if dates else []
    if not all(each.date for each in offers):
        when.append("partly undated" if dates else "undated")
    return Price(
        per_gpu_hour=median(rates),
        basis=", ".join(["spot" if offers[0].is_spot else "on demand", whose, *when]),
        per_gpu_hour_range=(min(rates), max(rates)),
        date=max(dates, default=None),
        sources=sorted({each.source for each in offers}),
        is_spot=offers[0].is_spot,
    )


def misplaced_prices(prices: PriceBook, cards: Sequence[Gpu]) -> Iterator[Finding]:
    """A price for `a100`, which is the 80 GB card, where only `a100-40gb` is asked about."""
    asked = {card.id for card in cards}
    for priced in sorted(filter(None, prices.given.keys() - asked)):
        kin = (each for each in sorted(asked - prices.given.keys()) if _family(each) == _family(priced))
        if None not in prices.given and (meant := next(kin, None)):
            message = f"--price is for {priced}, which is not asked about. {meant} is billed at its own price."
            yield Finding(code="price-unused", severity="warning", message=message, fix=f"Give --price {meant}=PRICE.")


def _family(gpu_id: str) -> str:
    """`a100`, or `rtx-4090`."""
    match = re.match(r"\D*\d+", gpu_id)
    return match[0] if match else gpu_id
