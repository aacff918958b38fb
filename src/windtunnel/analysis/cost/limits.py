"""A bill against the deadline and the budget."""

from collections.abc import Iterator
from math import isfinite

from msgspec.structs import replace

from windtunnel.analysis.cost.bill import Bill
from windtunnel.analysis.cost.terms import Terms
from windtunnel.core.results.common import Finding
from windtunnel.core.units.money import format_money
from windtunnel.core.units.numbers import format_seconds

_NEVER_FINISHES = Finding(
    code="never-finishes",
    severity="error",
    message="Failures come so often that the job would never get from one checkpoint to the next.",
    fix="Shorten --checkpoint-every, --checkpoint-time or --restart-time.",
)
_NO_CHECKPOINTS = Finding(
    code="no-checkpoints",
    severity="warning",
    message="Failures are counted but checkpoints are not, so each failure starts the job again from its first step.",
    fix="Add --checkpoint-time: how long a save stops training, such as 2m.",
)
_SPOT_WITHOUT_LOSSES = Finding(
    code="spot-loss-not-counted",
    severity="info",
    message="Spot GPUs can be taken away, and the work that this loses is not counted.",
    fix="Add --failure-every and --checkpoint-time.",
)


def judge(bill: Bill, terms: Terms) -> Iterator[Finding]:
    """An error for each limit that is missed."""
    deadline, budget, currency = terms.deadline_seconds, terms.budget, terms.prices.currency
    extras = terms.extras
    is_unsaved = extras.failures and not (extras.checkpoint_seconds or extras.checkpoint_interval_seconds)
    if not isfinite(bill.seconds):
        yield replace(_NO_CHECKPOINTS, code=_NEVER_FINISHES.code, severity="error") if is_unsaved else _NEVER_FINISHES
        return
    if is_unsaved:
        yield _NO_CHECKPOINTS
    if deadline and bill.seconds > deadline:
        message = f"It takes {format_seconds(bill.seconds)}, and the deadline is {format_seconds(deadline)}."
        yield Finding(code="over-deadline", severity="error", message=message)
    if budget and bill.total and bill.total > budget:
        message = f"It costs {format_money(bill.total, currency)}, and the budget is {format_money(budget, currency)}."
        yield Finding(code="over-budget", severity="error", message=message)
    if terms.prices.is_spot and not terms.extras.failures:
        yield _SPOT_WITHOUT_LOSSES
