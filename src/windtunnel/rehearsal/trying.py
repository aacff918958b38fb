"""`--try`: the unedited script, rehearsed again with some changes applied."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from windtunnel.core.errors import InputError, NoVerdictError
from windtunnel.core.results.advice import CHANGES, Figures, Tried
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.run import RunReport
from windtunnel.core.trace.notes import ChangeApplied
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.advising import add_advice, with_money
from windtunnel.rehearsal.attempt import Setup
from windtunnel.rehearsal.policy import split_names, suggest
from windtunnel.rehearsal.progress import Progress
from windtunnel.rehearsal.rehearse import observe, report_on


def parse_changes(given: Sequence[str] | None) -> tuple[str, ...]:
    names = split_names(given or ())
    for name in names or [""] * bool(given):
        if name not in CHANGES:
            raise InputError(
                f"--try has no change {name[:40]!r}.{suggest(name, CHANGES)} It takes {', '.join(CHANGES)}."
            )
    if {"bf16", "fp16"} <= set(names):
        raise InputError("--try applies its changes together, so give bf16 or fp16, not both.")
    return tuple(names)


def add_trial(report: RunReport, setup: Setup, changes: Sequence[str], progress: Progress) -> RunReport:
    """`report` is that of `setup` as it stands, and keeps its meaning."""
    if not changes:
        return report
    progress.begin(f"with {' and '.join(changes)}")
    tried = _try(report, dataclasses.replace(setup, changes=tuple(changes)))
    findings = [with_money(_with_rehearsed_gain(each, tried), report) for each in report.findings]
    return replace(report, findings=findings, tried=[tried])


def _try(report: RunReport, setup: Setup) -> Tried:
    changes, before = list(setup.changes), _figures(report)
    try:
        rehearsed = observe(setup)
    except NoVerdictError as error:
        failure = Finding(
            code=Code.CHANGE_FAILED, severity="error", message=str(error), file=error.file, line=error.line
        )
        return Tried(changes=changes, before=before, after=None, new_findings=[failure])
    changed = add_advice(report_on(rehearsed), rehearsed)
    notes = rehearsed.seen.all(ChangeApplied)
    # A job that still does not fit has a new way to fit: what it needs on top of these changes.
    known = {finding.code for finding in report.findings if finding.severity != "info"} - {Code.HOW_TO_FIT}
    return Tried(
        changes=changes,
        applied=[note.description for note in notes],
        without_effect=[name for name in changes if all(note.change != name for note in notes)],
        before=before,
        after=_figures(changed),
        currency=changed.cost.currency or report.cost.currency,
        new_findings=[each for each in changed.findings if each.severity != "info" and each.code not in known],
    )


def _figures(report: RunReport) -> Figures:
    return Figures(
        fits=report.memory.fits,
        needed_bytes=report.memory.needed_bytes,
        peak_allocated_bytes=report.memory.peak_allocated_bytes,
        peak_reserved_bytes=report.memory.peak_reserved_bytes,
        step_seconds=report.time.step_seconds,
        cost_per_thousand_steps=report.cost.per_thousand_steps,
        tensor_core_flops_share=report.tensor_cores.flops_share if report.tensor_cores else None,
    )


def _with_rehearsed_gain(finding: Finding, tried: Tried) -> Finding:
    """The estimate gives way where exactly its change was rehearsed."""
    gain, before, after = finding.gain, tried.before, tried.after
    if not gain or not after or not gain.change or set(gain.change.split(",")) != set(tried.changes):
        return finding
    rehearsed = Gain(memory_bytes=before.needed_bytes - after.needed_bytes, change=gain.change, is_rehearsed=True)
    if before.step_seconds and after.step_seconds:
        saved = before.step_seconds - after.step_seconds
        rehearsed = replace(rehearsed, step_seconds=saved, step_share=saved / before.step_seconds)
    if finding.code == Code.HOW_TO_FIT and finding.fix:
        verdict = {True: "fits", False: "still does not fit", None: "fits so far, with no verdict"}[after.fits]
        message = f"Rehearsed with {' and '.join(tried.changes)}, it {verdict}, at {format_bytes(after.needed_bytes)}."
        finding = replace(finding, message=f"{message} {finding.fix.caution}".rstrip())
    return replace(finding, gain=rehearsed)
