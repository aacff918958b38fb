"""Runs that have no value, or one that needs a remark."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.diagnose.seeds.metrics import Metric, held_out_names
from windtunnel.diagnose.seeds.metrics.samples import normalise
from windtunnel.diagnose.seeds.outcome import Outcome

_LABELS_SHOWN = 6
_CODES_AND_FIXES = {
    "failed": ("run-failed", "Once the cause is gone, --retry-failed runs just these again."),
    "nan": ("run-diverged", "Report it beside the mean, which covers only the runs that did not diverge."),
    "no-metric": (
        "no-metric",
        "Say where the value is with --metric, --pattern or --metric-file. Finished runs are read again, not rerun.",
    ),
    "unfinished": ("run-unfinished", "The same command goes on with these."),
}


def missing_values(outcomes: list[Outcome]) -> Iterator[Finding]:
    alike = defaultdict(list)
    for outcome in outcomes:
        if outcome.result.status != "ok":
            alike[outcome.result.status, outcome.result.reason].append(outcome)
    for (status, reason), group in alike.items():
        code, fix = _CODES_AND_FIXES[status]
        log = group[0].result.log
        if log is None:
            reason = "not started, since the first runs gave no value"
            fix = "They start once the metric is found."
        yield Finding(code=code, severity="error", message=f"{_labels(group)}: {reason}.", fix=Fix(fix), file=log)


def doubtful_values(outcomes: list[Outcome]) -> Iterator[Finding]:
    alike, names = defaultdict(list), {}
    for outcome in outcomes:
        if outcome.reading:
            names[normalise(outcome.reading.name)] = outcome.reading.name
            if outcome.reading.doubt:
                alike[outcome.reading.doubt].append(outcome)
    for doubt, group in alike.items():
        yield Finding(code="nan-during-run", severity="warning", message=f"{_labels(group)}: {doubt}.")
    if len(names) > 1:
        yield Finding(
            code="mixed-metrics",
            severity="warning",
            message=f"The runs' values were read under different names: {', '.join(sorted(names.values()))}.",
            fix=Fix("Give --metric the full name."),
        )


def other_metrics(metric: Metric, outcomes: list[Outcome], *, is_printed: bool) -> Iterator[Finding]:
    """The value may not be the one that the user has in mind."""
    first = next((outcome for outcome in outcomes if outcome.reading), None)
    if first is None or first.reading is None or not is_printed:
        return
    if len(first.reading.splits) > 1:
        yield Finding(
            code="mixed-metrics",
            severity="warning",
            message=f"{metric.name} is printed for {' and for '.join(sorted(first.reading.splits))} under one name, "
            f"and all of those were read as one series. Seed {first.run.seed} gave `{first.reading.text}`.",
            fix=Fix(rf"Pick out the lines with a pattern, as in --pattern '(?i)test.*{metric.name}\W+([\d.]+)'."),
        )
    names = held_out_names(first.run.folder.log, metric) if metric.is_default else []
    if names and first.reading.name not in names:
        yield Finding(
            code="default-metric",
            severity="info",
            message=f"This is `{first.reading.name}`, since no metric was named. "
            f"The runs also print {', '.join(f'`{name}`' for name in names[:_LABELS_SHOWN])}.",
            fix=Fix(f"--metric {shlex.quote(names[0])} reads the same runs again, and repeats none."),
        )


def troubled_endings(outcomes: list[Outcome]) -> Iterator[Finding]:
    if full := [outcome for outcome in outcomes if outcome.ending and outcome.ending.disk_was_full]:
        yield Finding(
            code="disk-full",
            severity="warning",
            message=f"{_labels(full)}: the disk was full for a while, so the last lines of output may be missing.",
            fix=Fix("Check the end of the log. To run a seed again, delete its folder."),
        )
    left = {outcome.run: outcome.ending.left_running for outcome in outcomes if outcome.ending}
    if names := sorted({name for names in left.values() for name in names}):
        yield Finding(
            code="left-running",
            severity="warning",
            message=f"{_labels([outcome for outcome in outcomes if left.get(outcome.run)])}: the script ended while "
            f"{', '.join(names)} went on, which was then stopped. If that did the training, the value is not its last.",
            fix=Fix("Have the script wait for what it starts."),
        )


def repeated_attempts(outcomes: list[Outcome]) -> Iterator[Finding]:
    if again := [outcome for outcome in outcomes if outcome.result.attempts > 1]:
        message = f"{_labels(again)}: run again from the start. Earlier attempts are kept, as seed-N.attempt-M."
        yield Finding(code="run-repeated", severity="info", message=message)


def _labels(outcomes: list[Outcome]) -> str:
    parts = []
    for is_versus in (False, True):
        if seeds := [str(outcome.run.seed) for outcome in outcomes if bool(outcome.run.added) == is_versus]:
            more = f" and {len(seeds) - _LABELS_SHOWN} more" if seeds[_LABELS_SHOWN:] else ""
            listed = ", ".join(seeds[:_LABELS_SHOWN]) + more
            parts.append(f"seed{'s' * (len(seeds) > 1)} {listed}{' (versus)' * is_versus}")
    return "; ".join(parts).capitalize()
