"""A finding's gain in words."""

from windtunnel.core.results.common import Gain
from windtunnel.core.units.money import format_money
from windtunnel.core.units.numbers import format_bytes, format_seconds

_LEAST_SHARE, _LEAST_BYTES = 0.005, 1 << 20


def describe_gain(gain: Gain) -> str | None:
    """None where nothing is known of it."""
    if gain.step_share is None and gain.memory_bytes is None and gain.cost_share is None:
        return None
    parts = [*_time_and_money(gain)]
    if gain.memory_bytes and abs(gain.memory_bytes) >= _LEAST_BYTES:
        parts.append(f"{format_bytes(abs(gain.memory_bytes))} {'less' if gain.memory_bytes > 0 else 'more'} memory")
    check = f"; check with --try {gain.change}" if gain.change and parts else ""
    return f"{', '.join(parts) or 'next to nothing'} ({'rehearsed' if gain.is_rehearsed else f'estimate{check}'})"


def _time_and_money(gain: Gain) -> list[str]:
    parts = []
    if gain.step_share and gain.step_seconds and abs(gain.step_share) >= _LEAST_SHARE:
        seconds = format_seconds(abs(gain.step_seconds))
        parts.append(f"{abs(gain.step_share):.0%} {'less' if gain.step_share > 0 else 'more'} time ({seconds} a step)")
    elif gain.cost_share and gain.step_share is None:
        parts.append(f"{gain.cost_share:.0%} of the cost")
    if parts and gain.currency and (gain.total_cost or 0) >= 0.01:
        parts.append(f"{format_money(gain.total_cost or 0, gain.currency, 2)} in all")
    elif parts and gain.currency and (gain.cost_per_thousand_steps or 0) >= 0.01:
        parts.append(f"{format_money(gain.cost_per_thousand_steps or 0, gain.currency, 2)} per 1,000 steps")
    return parts
