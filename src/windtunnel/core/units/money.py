"""Amounts of money, read as people type them. Nothing here converts one currency into another."""

import re
from math import floor, log10
from typing import NamedTuple

from windtunnel.core.errors import InputError
from windtunnel.core.units.counts import SECONDS_PER_MONTH, scaled
from windtunnel.core.units.numbers import Quantity, normalise, quoted

_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£", "INR": "₹"}
_CODES = "usd eur gbp inr jpy cny chf cad aud nzd sgd hkd krw sek nok dkk pln czk brl mxn ils zar"
_CURRENCIES = (
    {"us$": "USD", "dollars": "USD", "dollar": "USD", "euros": "EUR", "euro": "EUR"}
    | {code: code.upper() for code in _CODES.split()}
    | {sign: code for code, sign in _SIGNS.items()}
)
_CURRENCY = re.compile("|".join(map(re.escape, _CURRENCIES)))
_PERIODS = {
    name: seconds
    for seconds, names in (
        (1, "s sec second"),
        (60, "min minute"),
        (3600, "h hr hour"),
        (86400, "d day"),
        (604800, "w week"),
        (SECONDS_PER_MONTH, "mo month"),
        (12 * SECONDS_PER_MONTH, "y yr year"),
    )
    for name in names.split()
}
_PER = r" ?(?:/|per |an? ) ?"
_PERIOD = re.compile(rf"{_PER}({'|'.join(_PERIODS)})$")
_PER_GPU = re.compile(rf"{_PER}gpu$|(?<=/)gpu[ -]?(?=h)|(?<=per )gpu[ -]?(?=h)|{_PER}gpu(?={_PER})")


class Money(NamedTuple):
    amount: float
    currency: str | None
    """None where the text names none."""
    period_seconds: float | None = None
    """For a rate, such as `200/month`."""


def parse_money(text: Quantity) -> Money:
    """A sum or a rate, such as `$10,000`, `10.000 €`, `50k` or `200 USD/month`."""
    return _parse(normalise(str(text)), text, "5000, $5k or 5.000 €", whole=True)


def parse_hourly_price(text: Quantity) -> Money:
    """By the hour, from `2.5`, `2,5 $`, `$2.50/GPU-hour` or `0.0007/s`."""
    # Hourly prices do come in thousandths, so `1,006` stays ambiguous.
    amount, currency, period = _parse(_PER_GPU.sub("", normalise(str(text))), text, "2.5 or $2.50/h", whole=False)
    return Money(amount * 3600 / period if period else amount, currency, 3600)


def format_money(amount: float, currency: str, digits: int = 4) -> str:
    """With `digits` significant digits, and cents only where they are among them: `$1,032,000`, `€2.50`, `$0.004`."""
    size = float(f"{abs(amount):.{digits}g}")
    magnitude = floor(log10(size)) if size else 0
    if magnitude < 0:
        text = f"{size:.{min(digits, 3) - magnitude - 1}f}".rstrip("0").ljust(4, "0")
    else:
        text = f"{size:,.{2 if magnitude < min(digits - 1, 2) else 0}f}"
    text = _SIGNS[currency] + text if currency in _SIGNS else f"{text} {currency}"
    return f"-{text}" if amount < 0 else text


def _parse(plain: str, text: Quantity, example: str, *, whole: bool) -> Money:
    currencies = {_CURRENCIES[name] for name in _CURRENCY.findall(plain)}
    if len(currencies) > 1:
        raise InputError(f"{quoted(text)} names two currencies. Write it like {example}.")
    plain = _CURRENCY.sub("", plain).strip()
    period = _PERIOD.search(plain)
    seconds = _PERIODS[period[1]] if period else None
    # Only the rate for a short time comes in thousandths, so `1.500/month` is as large as `1.500`.
    is_whole = whole and (seconds is None or seconds > _PERIODS["day"])
    amount = scaled(_PERIOD.sub("", plain).strip(), text, example, whole=is_whole)
    return Money(float(amount), next(iter(currencies), None), seconds)
