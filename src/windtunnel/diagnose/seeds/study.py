"""A study from request to report."""

import errno
import os
from pathlib import Path

import msgspec

from windtunnel.core.errors import InputError
from windtunnel.core.results.common import Finding, by_severity
from windtunnel.core.results.seeds import SavedStudy, SeedsReport, Spread, Versus
from windtunnel.diagnose.seeds.conduct import Scheduler, Tell
from windtunnel.diagnose.seeds.findings import find_all
from windtunnel.diagnose.seeds.outcome import RunOutcome
from windtunnel.diagnose.seeds.request import StudyRequest
from windtunnel.diagnose.seeds.slurm import check_slurm
from windtunnel.diagnose.seeds.statistics import compare, summarise
from windtunnel.diagnose.seeds.store import choose_study, locked, save_study
from windtunnel.runtime import Interpreter
from windtunnel.runtime.interpreter import choose_for_job
from windtunnel.runtime.signals import interruptible


def run_study(request: StudyRequest, tell: Tell) -> SeedsReport:
    """Run what the study still lacks, and report on all of it."""
    if request.sbatch is not None:
        check_slurm()
    python = choose_for_job(request.job, request.python)[0]
    try:
        return _run(request, python, tell)
    except OSError as error:
        place = error.filename or "the study"
        advice = "--study names another folder"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Make room, and the same command goes on from the runs that have ended"
        raise InputError(f"Cannot use {place}: {error.strerror or error}. {advice}.") from error


def _run(request: StudyRequest, python: Interpreter, tell: Tell) -> SeedsReport:
    saved = SavedStudy(
        script=None if request.job.script is None else str(request.job.script),
        module=request.job.module,
        arguments=list(request.job.arguments),
        runner=request.job.shared_runner,
        variables=list(request.job.variables),
        seeding=request.seeding,
        python=str(python.path),
        torch_version=python.torch_version,
        metric=request.metric.name,
        pick=request.metric.pick,
        pattern=request.metric.pattern and request.metric.pattern.pattern,
        metric_file=request.metric_file,
    )
    folder, findings = choose_study(saved, request.study, fresh=request.fresh)
    for finding in findings:  # Now, while the user can still spare the runs.
        tell(f"{finding.message} {finding.fix}")
    with interruptible(), locked(folder) as lock:
        save_study(folder, saved)
        conductor = Scheduler(request, folder, python, tell)
        try:
            outcomes = conductor.conduct(lock)
        except KeyboardInterrupt:
            tell(f"The finished runs are kept in {os.path.relpath(folder)}. The same command goes on from there.")
            raise
        baseline = summarise([outcome.result for outcome in outcomes if not outcome.run.added])
        save_study(folder, msgspec.structs.replace(saved, baseline=baseline))
    return _report(request, outcomes, baseline, findings + conductor.findings, folder, python)


def _report(
    request: StudyRequest,
    outcomes: list[RunOutcome],
    baseline: Spread,
    findings: list[Finding],
    folder: Path,
    python: Interpreter,
) -> SeedsReport:
    versus = comparison = None
    if request.versus:
        spread = summarise([outcome.result for outcome in outcomes if outcome.run.added])
        versus = Versus(**msgspec.structs.asdict(spread), arguments=list(request.versus))
        pairs = [(first.value, second.value) for first, second in zip(baseline.runs, spread.runs, strict=True)]
        comparison = compare([(first, second) for first, second in pairs if first is not None and second is not None])
    findings = find_all(request, outcomes, comparison) + findings
    return SeedsReport(
        **msgspec.structs.asdict(baseline),
        findings=by_severity(findings),
        metric=request.metric.name,
        pick=request.metric.pick,
        seeding=request.seeding,
        versus=versus,
        comparison=comparison,
        study=str(folder),
        python=str(python.path),
        _nearest_metric=None if baseline.count else next(filter(None, (run.nearest_metric for run in outcomes)), None),
    )
