from contextlib import suppress
from math import isfinite

import pytest
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.core.errors import InputError
from windtunnel.core.units.counts import (
    format_count,
    parse_amount,
    parse_count,
    parse_flops,
    parse_share,
    parse_span,
    parse_tflops,
)
from windtunnel.core.units.money import format_money, parse_hourly_price, parse_money

DAY = 86400


def price(text):
    return parse_hourly_price(text).amount


def money(text):
    return parse_money(text).amount


PARSERS = [parse_count, parse_amount, parse_flops, parse_tflops, parse_share, parse_span, price, money]


@pytest.mark.parametrize(
    ("parse", "value", "texts"),
    [
        (parse_count, 1024, ["1024", "1,024", "1.024", "1 024", "1'024", "1_024", "1.024k", "1024 GPUs", "1024.0"]),
        (parse_count, 7 * 10**9, ["7B", "7b", "7 billion", "7e9", "7,000,000,000", "7.000.000.000", "7B params\r\n"]),
        (parse_count, 14 * 10**11, ["1.4T", "1,4 T", "1400B", "1.4 trillion tokens", "\ufeff1.4t", "~1.4T"]),
        (parse_flops, 5.88e23, ["5.88e23", "5,88e23", "5.88E+23", "5.88 x 10^23", "5.88\u00d710²³ FLOPs", "588 ZFLOP"]),
        (parse_flops, 1e24, ["10^24", "10**24", "10²⁴", "1 yottaFLOP"]),
        (parse_tflops, 2250, ["2250", "2,250", "2250 TFLOP/s", "2.25 PFLOPS", "2250tflops"]),
        (parse_share, 0.4, ["40%", "40 %", "40", "0.4", "0,4", ".4", "40 percent", "%40", "40\u00a0\uff05"]),
        (parse_share, 0.004, ["0.4%"]),
        (parse_span, 3 * DAY, ["3d", "3 days", "72h", "2d 24h", "3-00:00:00"]),
        (parse_span, 365 * DAY, ["12 months", "1y"]),
        (price, 2.5, ["2.5", "2,5 $", "$2.50", "2.50 USD", "2,50€/h", "$2.50/GPU-hour", "2.5 per GPU per hour"]),
        (price, 2.5, ["$2.50/hr/GPU", "2.50 an hour", "60/day", "2.500", "2.5/gpu/h"]),
        (money, 10_000, ["$10,000", "10.000 €", "10k", "US$ 10 000", "10,000.00", "10.000,00 EUR"]),
    ],
)
def test_reads_what_people_type(parse, value, texts):
    assert {text: parse(text) for text in texts} == dict.fromkeys(texts, pytest.approx(value))


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize("text", ["0", "-3", "\u22123", "nan", "inf", "1e999", "", "many", "1..2", "9" * 500])
def test_refuses_what_is_not_above_zero_and_finite(parse, text):
    with pytest.raises(InputError):
        parse(text)


@pytest.mark.parametrize(
    ("parse", "text", "reason"),
    [
        (parse_count, "1,024B", "ambiguous"),
        (parse_count, "2.5", "whole"),
        (parse_share, "1", "ambiguous"),
        (parse_share, "140%", "over 100%"),
        (parse_span, "3", "needs a unit"),
        (parse_tflops, "989e12", "TFLOP/s"),
        (price, "1,006", "ambiguous"),
        (money, "$5 EUR", "two currencies"),
    ],
)
def test_says_why_it_will_not_guess(parse, text, reason):
    with pytest.raises(InputError, match=reason):
        parse(text)


@given(st.text("0123456789.,e-+ %$kBTxd^/h", max_size=12), st.sampled_from(PARSERS))
def test_any_text_gives_a_usable_number_or_a_message(text, parse):
    with suppress(InputError):
        value = parse(text)
        assert value > 0 and isfinite(value)


@given(st.integers(1, 10**25))
def test_a_written_count_reads_back(count):
    assert parse_count(format_count(count)) == pytest.approx(count, rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((1_032_187.4, "USD"), "$1,032,000"),
        ((2.5, "EUR"), "€2.50"),
        ((0.5, "USD"), "$0.50"),
        ((0.0042, "USD", 2), "$0.0042"),
        ((0.9999, "USD", 2), "$1.00"),
        ((-53_104, "USD"), "-$53,100"),
        ((1234, "CHF", 2), "1,200 CHF"),
    ],
)
def test_writes_money_with_the_digits_it_has_earned(arguments, text):
    assert format_money(*arguments) == text
