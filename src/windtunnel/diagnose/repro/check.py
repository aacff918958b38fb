"""`windtunnel repro`, from the request to the report."""

from collections.abc import Callable
from dataclasses import replace

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.repro import Cause, ReproReport, SeedSpread
from windtunnel.diagnose.repro.causes import nature_of
from windtunnel.diagnose.repro.compare.history import History, check_destination, history_of, load_history, save_history
from windtunnel.diagnose.repro.compare.judge import Judgement, judge
from windtunnel.diagnose.repro.compare.sides import Sides, against_saved, versus_setting
from windtunnel.diagnose.repro.recipe import RECIPE, price_recipe
from windtunnel.diagnose.repro.request import Request
from windtunnel.diagnose.repro.reruns import Reruns, rerun
from windtunnel.diagnose.repro.risks import note_limits
from windtunnel.diagnose.repro.runner import Conditions, Runner
from windtunnel.diagnose.repro.spread import MetricReader, compare_spreads, find_study
from windtunnel.diagnose.repro.workspace import workspace
from windtunnel.runtime import find_interpreter
from windtunnel.runtime.signals import interruptible

_OLDEST_TORCH = "2.5"


def check(request: Request, tell: Callable[[str], None], read_metric: MetricReader) -> ReproReport:
    saved = load_history(request.against) if request.against else None
    if request.save:
        check_destination(request.save)
    study = find_study(request)
    interpreter = find_interpreter(request.python, request.job, oldest_torch=_OLDEST_TORCH)
    with interruptible(), workspace() as folder:
        runner = Runner(request, interpreter, folder, tell)
        base = RECIPE if request.deterministic else Conditions()
        if saved or request.versus is not None:
            return _report(runner, *_compare(runner, replace(base, state=True), saved))
        reruns = rerun(runner, replace(base, state=request.save is not None))
        if request.save:
            save_history(history_of(reruns.runs[0], request.job), request.save)
        return _report(runner, reruns, None, compare_spreads(study, reruns.runs, read_metric) if study else None)


def _compare(runner: Runner, base: Conditions, saved: History | None) -> tuple[Reruns, Judgement]:
    request = runner.request
    sides: Sides = against_saved(runner, base, saved) if saved else versus_setting(runner, base, request.versus or ())
    judgement = judge(sides, request.tolerance)
    if judgement.explanation is None:
        return Reruns([sides.run]), judgement
    # The two sides are not to blame if the script differs from itself.
    reruns = rerun(runner, replace(base, state=False), first=sides.run)
    if reruns.explanations and nature_of(reruns.explanations) != "kernel-noise":
        message = "The script does not agree with itself, so the comparison says nothing until that is mended."
        reruns.findings.insert(0, Finding(code="differs-from-itself", severity="warning", message=message))
        return reruns, replace(judgement, explanation=None)
    return Reruns(reruns.runs), judgement


def _report(
    runner: Runner, reruns: Reruns, judgement: Judgement | None, spread: SeedSpread | Finding | None = None
) -> ReproReport:
    request, run = runner.request, reruns.runs[0]
    explanations = [judgement.explanation] if judgement and judgement.explanation else reruns.explanations
    causes = [explanation.cause for explanation in explanations]
    recipe = price_recipe(runner, run) if request.deterministic else None
    return ReproReport(
        findings=[
            *(_as_finding(cause, is_of_reruns=bool(reruns.explanations)) for cause in causes),
            *reruns.findings,
            *(judgement.findings if judgement else []),
            *note_limits(run),
            *([spread] if isinstance(spread, Finding) else []),
        ],
        reproducible=not explanations,
        divergence=explanations[0].divergence if explanations else None,
        cause=causes[0] if causes else None,
        causes=causes,
        nature=nature_of(reruns.explanations) if reruns.explanations else None,
        agree_when_pinned=reruns.agree_when_pinned,
        runs=max(len(reruns.runs), 2),
        runs_in_all=runner.count,
        steps_observed=len(run.steps()),
        step_kind=run.step_kind,
        stopped_by="steps" if run.was_cut else "end",
        devices=[run.setup.get("gpu", "cuda") if device == "cuda" else device for device in run.devices],
        processes=len(run.processes),
        python=str(runner.interpreter.path),
        torch_version=runner.interpreter.torch_version,
        deterministic=recipe,
        comparison=judgement.comparison if judgement else None,
        spread=spread if isinstance(spread, SeedSpread) else None,
        saved=str(request.save) if request.save else None,
        guard=run.guard,
    )


def _as_finding(cause: Cause, *, is_of_reruns: bool) -> Finding:
    code = cause.kind if is_of_reruns else "sides-differ"
    return Finding(
        code=code,
        severity="error",
        message=cause.message,
        fix=Fix(code=cause.fix) if cause.fix else None,
        file=cause.file,
        line=cause.line,
    )
