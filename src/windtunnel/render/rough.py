"""Predictions with two significant digits, which is all that they have earned."""

from windtunnel.core.units.money import format_money
from windtunnel.core.units.numbers import format_seconds


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def rough_time(seconds: float) -> str:
    return " ".join(_number_and_unit(seconds))


def time_range(seconds: tuple[float, float]) -> str:
    """With the unit once where both ends share it."""
    (low, low_unit), (high, unit) = map(_number_and_unit, seconds)
    if (low, low_unit) == (high, unit):
        return f"{high} {unit}"
    return f"{low} to {high} {unit}" if low_unit == unit else f"{low} {low_unit} to {high} {unit}"


def money_range(amounts: tuple[float, float], currency: str) -> str:
    return " to ".join(dict.fromkeys(format_money(each, currency, 2) for each in amounts))


def _number_and_unit(seconds: float) -> tuple[str, str]:
    # Rounded before the unit is chosen where the units are decimal, so that 999 ms becomes 1.0 s.
    number, unit = format_seconds(two_digits(seconds) if seconds < 100 else seconds).split()
    value = two_digits(float(number.replace(",", "")))
    return f"{value:,.{int(value < 10)}f}", unit
