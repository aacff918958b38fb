"""Adds the advice to a report."""

from msgspec.structs import replace

from windtunnel.analysis.advice import Subject, advise, list_attention, tensor_core_share
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, by_severity
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal.rehearse import Rehearsed


def add_advice(report: RunReport, rehearsed: Rehearsed) -> RunReport:
    """Within each severity, what bears on the verdict stays first."""
    setup, seen = rehearsed.setup, rehearsed.seen
    prices = setup.terms.prices
    job = Subject(seen.trace, setup.gpu, report.memory, report.time, prices, setup.interconnect)
    advice = [with_money(finding, report) for finding in advise(job)]
    # The general fix for running out of memory gives way to one that was worked out for this job.
    superseded = [Code.OUT_OF_MEMORY] * any(each.code == Code.HOW_TO_FIT for each in advice)
    verdict = [replace(each, fix=None) if each.code in superseded else each for each in report.findings]
    return replace(
        report,
        findings=by_severity([*verdict, *advice]),
        tensor_cores=tensor_core_share(job),
        attention=list_attention(job),
    )


def with_money(finding: Finding, report: RunReport) -> Finding:
    """Time saved is money saved, at the report's price."""
    gain, cost, step_seconds = finding.gain, report.cost, report.time.step_seconds
    if not gain or not cost.per_thousand_steps or not step_seconds or not (gain.cost_share or gain.step_seconds):
        return finding
    saved = cost.per_thousand_steps * (gain.step_seconds / step_seconds if gain.step_seconds else gain.cost_share or 0)
    total = saved * cost.total_steps / 1000 if cost.total_steps else None
    return replace(finding, gain=replace(gain, cost_per_thousand_steps=saved, total_cost=total, currency=cost.currency))
