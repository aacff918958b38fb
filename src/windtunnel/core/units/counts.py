"""Counts, shares and lengths of time above zero: read as people type them, and written briefly."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import TypeVar

from windtunnel.core.errors import InputError
from windtunnel.core.units.numbers import (
    GROUPED,
    NUMBER,
    Quantity,
    above_zero,
    normalise,
    parse_seconds,
    quoted,
    to_decimal,
)

Given = TypeVar("Given")
T = TypeVar("T")

SCALES = {
    name: 10**power
    for power, names in (
        (0, [""]),
        (3, ["k", "thousand"]),
        (6, ["m", "mn", "mio", "million", "millions"]),
        (9, ["b", "g", "bn", "billion", "billions"]),
        (12, ["t", "tn", "trillion", "trillions"]),
    )
    for name in names
}
_TFLOPS_SCALES = {"": 1, "t": 1, "tera": 1, "p": 1000, "peta": 1000}
_FLOP_SCALES = SCALES | {
    name: 10**power
    for power, prefix in ((9, "giga"), (12, "tera"), (15, "peta"), (18, "exa"), (21, "zetta"), (24, "yotta"))
    for name in (prefix, prefix[0])
}
_SCALED = re.compile(rf"({NUMBER}) ?([a-z]*)")
_TIMES_TEN = re.compile(r" ?[x\u00d7*·] ?10 ?(?:\^|\*\*) ?")
_TEN = re.compile(r"^10 ?(?:\^|\*\*) ?")
_POWER_OF_TWO = re.compile(r"^2 ?(?:\^|\*\*) ?([0-9]{1,2})(?![0-9.,])")
_COUNTED = re.compile(r" ?(?:tokens?|param(?:eter)?s?|gpus?|steps?|epochs?|samples?|x)$")
_PERCENT = re.compile(r" ?(?:%|percent|per cent|pct) ?")
_CALENDAR = re.compile(r"(.*?) ?(mo|months?|y|yrs?|years?)")
SECONDS_PER_MONTH = 730 * 3600
"""A twelfth of a year, as clouds bill it."""


def read_option(option: str, text: Given | None, parse: Callable[[Given], T]) -> T | None:
    """The value of an option, if it was given. A refusal names the option."""
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def counted(number: int, noun: str) -> str:
    """A number with its noun: `1 GPU`, `1,024 GPUs`, `2 passes`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"


def parse_count(text: Quantity) -> int:
    """A whole number such as `8`, `1,024`, `1.024`, `7B`, `1.4T tokens` or `3e11`."""
    value = scaled(_COUNTED.sub("", _plain(text)), text, "8, 1024, 7B or 1.4T", whole=True)
    if value != int(value):
        raise InputError(f"{quoted(text)} is not a whole number.")
    return int(value)


def parse_amount(text: Quantity) -> float:
    """A number that need not be whole, such as `3`, `2,5` or `0.5 epochs`."""
    return float(scaled(_COUNTED.sub("", _plain(text)), text, "3 or 2.5"))


def parse_flops(text: Quantity) -> float:
    """Operations, such as `5.88e23`, `5,88 x 10^23` or `588 ZFLOPs`."""
    plain = re.sub(r" ?flops?$", "", _plain(text))
    return float(scaled(plain, text, "5.88e23", scales=_FLOP_SCALES, whole=True))


def parse_tflops(text: Quantity) -> float:
    """A rate in TFLOP/s, such as `989`, `989.4 TFLOP/s` or `2.25 PFLOPS`."""
    plain = re.sub(r" ?flop(?:s|/s|s/s)?$", "", _plain(text))
    value = scaled(plain, text, "989", scales=_TFLOPS_SCALES, whole="p" not in plain)
    if value > 10**6:
        raise InputError(f"{quoted(text)} is too large for one GPU. The unit is TFLOP/s: write it like 989.")
    return float(value)


def parse_share(text: Quantity, *, may_exceed_whole: bool = False) -> float:
    """A fraction, from `40%`, `40 %`, `40` or `0.4`."""
    plain, signs = _PERCENT.subn("", _plain(text))
    value = float(scaled(plain if signs < 2 else "", text, "40% or 0.4", scales={"": 1}))
    if not signs and (value == 1 or (may_exceed_whole and 1 < value < 2)):
        raise InputError(f"{quoted(text)} is ambiguous. Write it with a percent sign, such as {value:g}% or 20%.")
    share = value / 100 if signs or value > 1 else value
    if share > 1 and not may_exceed_whole:
        raise InputError(f"{quoted(text)} is over 100%.")
    return share


def is_percentage(text: Quantity) -> bool:
    return bool(_PERCENT.search(_plain(text)))


def parse_span(text: str) -> float:
    """Seconds, from a duration with its unit: `30s`, `3d`, `1h 30m`, `2 months`."""
    plain = normalise(text)
    if re.fullmatch(NUMBER, plain):
        scaled(plain, text, "90s, 5m, 12h or 3d")
        raise InputError(f"{quoted(text)} needs a unit, such as {plain}s, {plain}h or {plain}d.")
    if long := _CALENDAR.fullmatch(plain):
        return float(scaled(long[1], text, "2 months")) * SECONDS_PER_MONTH * (1 if long[2][0] == "m" else 12)
    if plain.startswith(("-", "\u2212")) or not (seconds := parse_seconds(text)):
        raise InputError(f"{quoted(text)} must be above zero.")
    return seconds


def scaled(
    plain: str, text: Quantity, example: str, *, scales: Mapping[str, int] = SCALES, whole: bool = False
) -> Decimal:
    """The number above zero in `plain`, times its scale. With `whole`, a bare `1.024` or `1,024` is in thousands."""
    if not isinstance(text, str):
        return above_zero(text)
    match = _SCALED.fullmatch(plain.lstrip("-\u2212"))
    if not match or match[2] not in scales:
        raise InputError(f"{quoted(text)} is not a number that can be used here. Write it like {example}.")
    digits, scale = match[1], scales[match[2]]
    if whole and scale == 1 and GROUPED.fullmatch(digits):
        digits = re.sub("[^0-9]", "", digits)
    value = to_decimal(digits, text) * scale
    if not value or plain != match[0]:
        raise InputError(f"{quoted(text)} must be above zero.")
    return value


def format_count(count: float) -> str:
    """A count as text: `950`, `32,768`, `7B`, `1.4T`, `5.88e23`."""
    if count < 999_500:
        return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    for letter, size in (("M", 1e6), ("B", 1e9), ("T", 1e12)):
        if count / size < 999.5:
            return f"{count / size:.3g}{letter}"
    return f"{count:.3g}".replace("e+", "e")


def format_share(share: float) -> str:
    return f"{float(f'{share * 100:.3g}'):g}%"


def _plain(text: Quantity) -> str:
    """With powers of ten, as papers print them, turned into exponents, and a power of two worked out."""
    plain = _POWER_OF_TWO.sub(lambda power: str(2 ** int(power[1])), normalise(str(text)))
    return _TEN.sub("1e", _TIMES_TEN.sub("e", plain)).removeprefix("~")
