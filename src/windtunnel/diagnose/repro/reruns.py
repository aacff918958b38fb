"""The main question: does the script agree with itself, and if not, why?"""

from dataclasses import dataclass, field, replace

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.common import Finding
from windtunnel.diagnose.repro.causes import Explanation, explain, is_logged_timing
from windtunnel.diagnose.repro.experiments import Experiments, Trial
from windtunnel.diagnose.repro.leftovers import blame_real_files, try_leftovers
from windtunnel.diagnose.repro.parting import find_parting, summarise
from windtunnel.diagnose.repro.records import Run
from windtunnel.diagnose.repro.risks import open_risks, warn_of_risks
from windtunnel.diagnose.repro.runner import Conditions, Runner

_RUNS_WHEN_CHANCE_COULD_HIDE = 4
_RESULTS = {"loss", "weights", "output", "read"}


@dataclass
class Reruns:
    runs: list[Run]
    """As the script stands, without experiments."""
    explanations: list[Explanation] = field(default_factory=list)
    agree_when_pinned: bool | None = None
    findings: list[Finding] = field(default_factory=list)


def rerun(runner: Runner, base: Conditions, first: Run | None = None) -> Reruns:
    """`first` is a run that has been made already. Its files are gone, so they are not tried."""
    on_layer = replace(base, layer=runner.folder / "leftovers")
    first = first or runner.run("the script as it is" if not base.pins else "with the recipe", on_layer)
    _require_results(first)
    reruns = Reruns([first])
    trial, variant = _until_they_part(runner, base, reruns.runs)
    if trial.parting and (first.guard.allowed or first.guard.downloads_kept):
        # If those files are the cause, any two later runs agree, and whatever was pinned in them would be blamed.
        later = runner.run(
            "again, since the first left real files", replace(base, entropy_seed=first.entropy_seed, state=False)
        )
        if (parting := find_parting(later, trial.second)) is None:
            return Reruns(reruns.runs, [blame_real_files(trial)])
        trial = replace(trial, first=later, parting=parting)
    if trial.parting:
        runner.tell(f"  {summarise(trial.parting)} Looking for the cause, a source at a time.")
        trial = _investigate(Experiments(runner, base, trial, variant), reruns)
    if trial.parting is None:
        reruns.findings += warn_of_risks(trial.first, trial.pins)
        _add_leftovers(runner, on_layer, trial, reruns)
    return reruns


def _require_results(run: Run) -> None:
    has_losses = any(step["losses"] for step in run.steps())
    if not (has_losses or any(record.site.role in _RESULTS for name in run.processes for record in run.records(name))):
        raise NoVerdictError(
            "The script took no step and read no tensor on its main thread, so there is nothing to compare. "
            "Give it the arguments that make it train."
        )


def _until_they_part(runner: Runner, base: Conditions, runs: list[Run]) -> tuple[Trial, int]:
    """The first pair that differs, else the last, and the variant of its second run."""
    first, asked = runs[0], runner.request.runs
    most = max(asked, _RUNS_WHEN_CHANCE_COULD_HIDE if open_risks(first, base.pins) else 0)
    trial, compared = Trial(base.pins, first, first, None), 0
    while len(runs) < (asked if trial.parting else most):
        purpose = "again" if len(runs) < asked else "again, since a source could agree by chance"
        runs.append(runner.run(purpose, replace(base, variant=len(runs), state=False)))
        if trial.parting is None:
            trial, compared = Trial(base.pins, first, runs[-1], find_parting(first, runs[-1])), len(runs) - 1
    return trial, compared


def _investigate(experiments: Experiments, reruns: Reruns) -> Trial:
    outcome = experiments.search()
    reruns.explanations += explain(outcome, experiments)
    if reruns.explanations:
        reruns.agree_when_pinned = outcome.last.parting is None
    for culprit in filter(is_logged_timing, outcome.culprits):
        site = culprit.before.parting.site if culprit.before.parting else None
        message = "A timing is kept in a tensor here. It differs between runs, and never reaches training."
        file, line = (site.file, site.line) if site else (None, None)
        reruns.findings.append(Finding(code="logged-timing", severity="info", message=message, file=file, line=line))
    return outcome.last


def _add_leftovers(runner: Runner, on_layer: Conditions, agreed: Trial, reruns: Reruns) -> None:
    found = try_leftovers(runner, replace(on_layer, pins=agreed.pins, state=False), agreed.first)
    if isinstance(found, Explanation):
        reruns.explanations.append(found)
        reruns.agree_when_pinned = True
    elif found:
        reruns.findings.append(found)
