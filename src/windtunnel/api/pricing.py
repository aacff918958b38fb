"""`cost` as a function, and the options about money that `run` and `plan` share with it."""

from functools import partial

from msgspec.structs import asdict
from typing_extensions import Unpack

from windtunnel.analysis.cost.estimate import ask, estimate
from windtunnel.analysis.cost.pricing import OFFERS_CURRENCY, PriceBook, fetch_offers
from windtunnel.analysis.cost.terms import (
    Extras,
    Length,
    MoneyReader,
    Terms,
    parse_delay,
    parse_discount,
    parse_peak,
    read_failures,
)
from windtunnel.api.keywords import as_path, command, describe_call, listed
from windtunnel.api.options import CostOptions, MoneyOptions
from windtunnel.api.reports import CostResult, make_page, output_file, write_files
from windtunnel.core.errors import InputError
from windtunnel.core.hardware.catalog import named_gpu
from windtunnel.core.units.counts import parse_count, parse_flops, parse_share, parse_span, read_option


@command
def estimate_cost(**options: Unpack[CostOptions]) -> CostResult:
    """Time and cost from a run's size: `estimate_cost(params="7B", tokens=1e12, gpus=64).total`."""
    page = output_file("--html", options.get("html"), ".html", ".htm")
    question = ask(
        flops=read_option("--flops", options.get("flops"), parse_flops),
        params=read_option("--params", options.get("params"), parse_count),
        tokens=read_option("--tokens", options.get("tokens"), parse_count),
        gpu=named_gpu(options.get("gpu"), as_path(options.get("gpu_file"))),
        gpu_count=read_option("--gpus", options.get("gpus"), parse_count),
        precision=options.get("precision"),
        peak_tflops=read_option("--peak-tflops", options.get("peak_tflops"), parse_peak),
        mfu=read_option("--mfu", options.get("mfu"), parse_share),
        terms=read_terms(options, Length()),
    )
    report = CostResult(**asdict(estimate(question)))
    write_files(report, {page: lambda: make_page(report, describe_call("cost", options)).encode()})
    return report


def read_terms(options: MoneyOptions, length: Length) -> Terms:
    money = MoneyReader()
    given = read_option("--price", listed(options.get("price")), money.prices) or {}
    budget, extras = read_option("--budget", options.get("budget"), money.sum), _read_extras(options, money)
    deadline = read_option("--deadline", options.get("deadline"), parse_span)
    currency = money.currency or OFFERS_CURRENCY
    if currency != OFFERS_CURRENCY and not given:
        raise InputError(f"The listed prices are in {OFFERS_CURRENCY}. Give --price in {currency} too.")
    offers = fetch_offers() if options.get("live_prices") else ()
    return Terms(PriceBook(currency, given, options.get("spot", False), offers), extras, length, deadline, budget)


def _read_extras(options: MoneyOptions, money: MoneyReader) -> Extras:
    extras = Extras(
        checkpoint_seconds=read_option("--checkpoint-time", options.get("checkpoint_time"), parse_span),
        checkpoint_interval_seconds=read_option("--checkpoint-every", options.get("checkpoint_every"), parse_span),
        failures=read_failures(options.get("failure_every"), options.get("restart_time")),
        validation=read_option("--validation", options.get("validation"), parse_delay),
        data_stalls=read_option("--data-stalls", options.get("data_stalls"), parse_delay),
        idle=read_option("--idle", options.get("idle"), parse_delay),
        storage=read_option("--storage", options.get("storage"), money.charge),
        network=read_option("--network", options.get("network"), money.charge),
        discount=read_option("--discount", options.get("discount"), parse_discount),
        margin=read_option("--margin", options.get("margin"), partial(parse_share, may_exceed_whole=True)),
    )
    if extras.checkpoint_seconds and not (extras.checkpoint_interval_seconds or extras.failures):
        raise InputError("--checkpoint-time needs --checkpoint-every, or --failure-every to find the best interval.")
    if extras.checkpoint_interval_seconds and not (extras.checkpoint_seconds or extras.failures):
        raise InputError("--checkpoint-every needs --checkpoint-time: how long a save stops training.")
    return extras
