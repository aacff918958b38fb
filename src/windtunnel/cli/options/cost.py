"""The options about money and time that `cost` and `run` share."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from windtunnel.analysis.cost.live import fetch_offers
from windtunnel.analysis.cost.pricing import OFFERS_CURRENCY, PriceBook
from windtunnel.analysis.cost.reading import Purse, parse_delay, parse_discount, read_failures
from windtunnel.analysis.cost.terms import Extras, Length, Terms
from windtunnel.cli.options.groups import Text, option
from windtunnel.core.errors import InputError
from windtunnel.core.units.counts import parse_amount, parse_count, parse_share, parse_span, read_option

_length = partial(option, "Length of the whole run (default: read from the script)")
_money = partial(option, "Price and limits")
_extra = partial(option, "Extras (each is a line of the bill, and none is counted unless given)")


@dataclass(frozen=True)
class LengthOptions:
    total_steps: Annotated[Text, _length("N", "Steps in all, such as 100k.")] = None
    tokens: Annotated[Text, _length("N", "Tokens in all, such as 10B.")] = None
    epochs: Annotated[Text, _length("N", "Passes over the script's DataLoader.")] = None

    def read(self) -> Length:
        if sum(each is not None for each in vars(self).values()) > 1:
            raise InputError("Give only one of --total-steps, --tokens and --epochs.")
        return Length(
            steps=read_option("--total-steps", self.total_steps, parse_count),
            tokens=read_option("--tokens", self.tokens, parse_count),
            epochs=read_option("--epochs", self.epochs, parse_amount),
        )


@dataclass(frozen=True)
class CostOptions:
    price: Annotated[list[str] | None, _money("PRICE", "Of a GPU-hour: 2.5, or h100=2.5. Default: as listed.")] = None
    spot: Annotated[bool, _money(None, "Use spot prices.", "--spot")] = False
    live_prices: Annotated[bool, _money(None, "Download today's prices, with gpuhunt.", "--live-prices")] = False
    deadline: Annotated[Text, _money("TIME", "The longest it may take, such as 3d.")] = None
    budget: Annotated[Text, _money("SUM", "The most it may cost, such as $5k.")] = None
    checkpoint_time: Annotated[Text, _extra("TIME", "How long a save stops training.")] = None
    checkpoint_every: Annotated[Text, _extra("TIME", "Between saves. Default: the best.")] = None
    failure_every: Annotated[Text, _extra("TIME", "Between failures or spot losses: 8h, 50k GPU-hours, typical.")] = (
        None
    )
    restart_time: Annotated[Text, _extra("TIME", "To get going again. Default: 10m.")] = None
    validation: Annotated[Text, _extra("%|TIME", "Spent on validation: 5%, or 2h in all.")] = None
    data_stalls: Annotated[Text, _extra("%|TIME", "Spent waiting for data.")] = None
    idle: Annotated[Text, _extra("%|TIME", "Reserved and paid for, but not used.")] = None
    storage: Annotated[Text, _extra("%|SUM", "Such as 500, 200/month or 3%.")] = None
    network: Annotated[Text, _extra("%|SUM", "As for --storage.")] = None
    discount: Annotated[Text, _extra("%", "Off the GPUs' price, for reserving.")] = None
    margin: Annotated[Text, _extra("%", "On top of time and cost.")] = None

    def read(self, length: LengthOptions | None = None) -> Terms:
        purse = Purse()
        given = read_option("--price", "", lambda _: purse.prices(self.price or ())) or {}
        budget, extras = read_option("--budget", self.budget, purse.sum), self._read_extras(purse)
        deadline = read_option("--deadline", self.deadline, parse_span)
        whole_length = length.read() if length else Length()
        currency = purse.currency or OFFERS_CURRENCY
        if currency != OFFERS_CURRENCY and not given:
            raise InputError(f"The listed prices are in {OFFERS_CURRENCY}. Give --price in {currency} too.")
        prices = PriceBook(currency, given, self.spot, fetch_offers() if self.live_prices else ())
        return Terms(prices, extras, whole_length, deadline, budget)

    def _read_extras(self, purse: Purse) -> Extras:
        extras = Extras(
            checkpoint_seconds=read_option("--checkpoint-time", self.checkpoint_time, parse_span),
            checkpoint_interval_seconds=read_option("--checkpoint-every", self.checkpoint_every, parse_span),
            failures=read_failures(self.failure_every, self.restart_time),
            validation=read_option("--validation", self.validation, parse_delay),
            data_stalls=read_option("--data-stalls", self.data_stalls, parse_delay),
            idle=read_option("--idle", self.idle, parse_delay),
            storage=read_option("--storage", self.storage, purse.charge),
            network=read_option("--network", self.network, purse.charge),
            discount=read_option("--discount", self.discount, parse_discount),
            margin=read_option("--margin", self.margin, partial(parse_share, may_exceed_whole=True)),
        )
        if extras.checkpoint_seconds and not (extras.checkpoint_interval_seconds or extras.failures):
            raise InputError(
                "--checkpoint-time needs --checkpoint-every, or --failure-every to find the best interval."
            )
        if extras.checkpoint_interval_seconds and not (extras.checkpoint_seconds or extras.failures):
            raise InputError("--checkpoint-every needs --checkpoint-time: how long a save stops training.")
        return extras
