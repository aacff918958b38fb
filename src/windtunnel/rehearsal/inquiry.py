"""All that `run` and `plan` can ask of one job, from the first rehearsal to the judged report."""

import logging
from dataclasses import dataclass, field

from msgspec.structs import replace

from windtunnel.analysis.cost.pricing import misplaced_prices
from windtunnel.core.results.run import PARTIAL, RunReport
from windtunnel.rehearsal.advising import add_advice
from windtunnel.rehearsal.attempt import Output, Setup
from windtunnel.rehearsal.compare.ranking import CardComparison, add_comparison
from windtunnel.rehearsal.fit.search import Search, add_fit, find_largest_fit
from windtunnel.rehearsal.policy import Policy, apply_policy
from windtunnel.rehearsal.progress import Progress
from windtunnel.rehearsal.rehearse import Rehearsed, observe_so_far, report_on
from windtunnel.rehearsal.trying import add_trial

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inquiry:
    setup: Setup
    search: Search | None = None
    comparison: CardComparison | None = None
    changes: tuple[str, ...] = ()
    policy: Policy = field(default_factory=Policy)


def conduct(inquiry: Inquiry, output: Output, progress: Progress) -> tuple[RunReport, Rehearsed]:
    """The report, and the rehearsal that its figures describe. Only the first one's output goes to `output`."""
    if inquiry.search:
        _log.debug("Searching %s", inquiry.search.option)
        searched = find_largest_fit(inquiry.setup, inquiry.search, output, progress)
        rehearsed = searched.rehearsed
        report = add_fit(report_on(rehearsed), searched.fit)
    else:
        progress.begin(f"on a virtual {inquiry.setup.gpu.id}", is_silent=output == "none")
        rehearsed = observe_so_far(inquiry.setup, output, progress)
        _log.debug("Working out memory, time and cost from the trace")
        report = report_on(rehearsed)
    _log.debug(
        "It needs %s bytes over %s steps (%s)", report.memory.needed_bytes, report.steps_observed, report.stopped_by
    )
    if rehearsed.seen.is_partial and (report.stopped_by in PARTIAL or rehearsed.seen.child.ending == "interrupted"):
        return apply_policy(report, inquiry.policy), rehearsed
    if inquiry.comparison:
        _log.debug("Comparing %s cards", len(inquiry.comparison.cards))
        report = add_comparison(report, rehearsed, inquiry.comparison, progress)
    cards = inquiry.comparison.cards if inquiry.comparison else [inquiry.setup.gpu]
    report = replace(report, findings=[*report.findings, *misplaced_prices(inquiry.setup.terms.prices, cards)])
    _log.debug("Looking for advice")
    report = add_trial(add_advice(report, rehearsed), rehearsed.setup, inquiry.changes, progress)
    return apply_policy(report, inquiry.policy), rehearsed
