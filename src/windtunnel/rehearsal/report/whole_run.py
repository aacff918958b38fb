"""From the steps that were rehearsed to the time and cost of the whole job."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from windtunnel.analysis.cost import Terms, cost_of_steps
from windtunnel.analysis.cost.pricing import describe_price
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, by_severity
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import RunReport, Time
from windtunnel.core.units.numbers import format_seconds
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.length import UnknownLengthError, find_length
from windtunnel.rehearsal.report.command import leaves_work_out


def add_cost(report: RunReport, seen: Attempt, gpu: Gpu, terms: Terms) -> RunReport:
    """A job that does not fit has no cost."""
    if report.memory.fits is False:
        return report
    findings, assumptions = [], [*report.assumptions]
    try:
        length = find_length(seen, report.time, report.gpu_count, terms.length) if report.time.step_seconds else None
    except UnknownLengthError as error:
        length = None
        message = f"{'--tokens' if terms.length.tokens else '--epochs'} cannot be turned into steps: {error}."
        findings = [
            Finding(code=Code.LENGTH_UNKNOWN, severity="warning", message=message, fix=Fix("Give --total-steps."))
        ]
    allotted = seen.process.allocation_seconds if seen.process else None
    if length and allotted and terms.deadline_seconds is None:
        terms = dataclasses.replace(terms, deadline_seconds=allotted)
        assumptions.append(f"The deadline of {format_seconds(allotted)} is the Slurm job's --time.")
    costed = cost_of_steps(report.time, length, gpu, report.gpu_count, terms)
    findings += costed.findings
    has_limits = terms.deadline_seconds is not None or terms.budget is not None
    # What the user asked about comes before advice of the same weight, and never before another error.
    errors = [each for each in (*report.findings, *findings) if each.severity == "error"]
    others = by_severity(each for each in (*findings, *report.findings) if each not in errors)
    return replace(
        report,
        findings=errors + others,
        time=replace(report.time, total_seconds=costed.total_seconds),
        cost=_unjudged(costed.cost) if has_limits and leaves_work_out(seen) else costed.cost,
        assumptions=[
            *assumptions,
            *(_assumptions(costed.cost, report.time, gpu, terms) if report.time.step_seconds else ()),
        ],
    )


def _unjudged(cost: Cost) -> Cost:
    """Totals that leave work out can miss a limit, but cannot be said to meet it."""
    return replace(cost, meets_limits=cost.meets_limits and None)


def _assumptions(cost: Cost, time: Time, gpu: Gpu, terms: Terms) -> Iterator[str]:
    if cost.price is None:
        yield f"There is no cost, since {terms.prices.why_none(gpu)}. Give --price."
    elif cost.price.sources:
        yield describe_price(cost.price, terms.prices.currency)
    if cost.total_steps is None:
        yield "The length of the run is unknown. Give --total-steps, --tokens or --epochs for its totals."
    elif len(cost.lines) == 1:
        yield "The totals count steps alone: no start-up, evaluation, saving or restarts. --help lists the extras."
    if time.starved_step_seconds and time.step_seconds and not terms.extras.data_stalls:
        share = time.starved_step_seconds / time.step_seconds - 1
        yield f"The cost leaves out waiting for data. At this machine's pace that would be --data-stalls {share:.0%}."
