"""The cost of a rehearsed job, from its step time and its length."""

from math import isfinite
from typing import NamedTuple

from msgspec.structs import replace

from windtunnel.analysis.cost.bill import make_bill
from windtunnel.analysis.cost.limits import judge
from windtunnel.analysis.cost.terms import Extras, Terms
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.common import Finding
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.time import Time

_NEAR_LIMIT = Finding(
    code="near-limit",
    severity="warning",
    message="The likeliest figure meets the deadline and the budget, but the slow end of its range does not.",
    fix="Time a few steps on the card before you commit.",
)


class WholeLength(NamedTuple):
    steps: int
    basis: str
    is_sure: bool = True
    """Not so of a schedule, which a job may outlast."""


class Costed(NamedTuple):
    cost: Cost
    total_seconds: float | None
    findings: list[Finding]


def cost_of_steps(time: Time, length: WholeLength | None, gpu: Gpu, gpu_count: int, terms: Terms) -> Costed:
    price = terms.prices.price_of(gpu)
    rate = price.per_gpu_hour if price else None
    has_limits = bool(terms.deadline_seconds or terms.budget)
    cost = Cost(
        currency=terms.prices.currency if price else None,
        price=price,
        per_thousand_steps=rate and time.step_seconds and 1000 * time.step_seconds * gpu_count * rate / 3600,
        total_steps=length.steps if length else None,
        length_basis=length.basis if length else None,
        meets_limits=None if has_limits else True,
    )
    if not (length and time.step_seconds and time.step_seconds_range):
        why = "the length of the run is" if time.step_seconds else "the step time is"
        return Costed(cost, None, _not_judged(f"{why} unknown", terms, needs_length=bool(time.step_seconds)))
    bill, low, high = (
        make_bill(length.steps * step, gpu_count, rate, terms.extras)
        for step in (time.step_seconds, *time.step_seconds_range)
    )
    if not isfinite(high.seconds):
        return Costed(replace(cost, meets_limits=False), None, list(judge(high, terms)))
    findings = list(judge(bill, terms))
    meets: bool | None = not _has_error(findings)
    if meets and terms.budget and not price:
        meets, findings = None, findings + _not_judged(terms.prices.why_none(gpu), terms, needs_length=False)
    elif meets and _has_error(list(judge(high, terms))):
        findings.append(_NEAR_LIMIT)
    cost = replace(
        cost,
        total=bill.total,
        total_range=None if low.total is None or high.total is None else (low.total, high.total),
        total_seconds_range=(low.seconds, high.seconds),
        gpu_hours=bill.gpu_hours,
        lines=bill.lines,
        best_checkpoint_interval_seconds=bill.best_checkpoint_interval_seconds,
        meets_limits=meets,
        is_near_limit=_NEAR_LIMIT in findings,
    )
    return Costed(cost, bill.seconds, findings)


def _has_error(findings: list[Finding]) -> bool:
    return any(each.severity == "error" for each in findings)


def _not_judged(why: str, terms: Terms, *, needs_length: bool) -> list[Finding]:
    has_extras = needs_length and terms.extras != Extras()
    wanted = {"--deadline": terms.deadline_seconds, "--budget": terms.budget, "the extras": has_extras}
    names = [name for name, value in wanted.items() if value]
    message = f"Nothing can be said of {' or '.join(names)}, since {why}."
    fix = "Give --total-steps, --tokens or --epochs." if needs_length else None
    return [Finding(code="cost-unknown", severity="warning", message=message, fix=fix)] if names else []
