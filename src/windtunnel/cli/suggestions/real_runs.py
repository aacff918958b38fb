"""After `repro`, `seeds` and `measure`, which really run the script."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from windtunnel.cli.command_line import CommandLine
from windtunnel.core.results.measure import MeasureReport
from windtunnel.core.results.repro import ReproReport
from windtunnel.core.results.seeds import SeedsReport
from windtunnel.rehearsal.calibration import can_calibrate
from windtunnel.render.next_steps import NextStep

_MOST = 2
_MOST_SEEDS_SUGGESTED = 50
_SEED_NAME = r"(?:--)?(?:random[-_])?seed"


def after_repro(report: ReproReport, typed: CommandLine) -> list[NextStep]:
    return list(islice(_after_repro(report, typed), _MOST))


def _after_repro(report: ReproReport, line: CommandLine) -> Iterator[NextStep]:
    is_resumed = report.comparison and report.comparison.resumed_after_step
    if report.nature == "leak" or (not report.reproducible and (is_resumed or line.has("--against"))):
        yield NextStep("Once that is mended, to check it", line.words)
        return
    if report.nature and not report.deterministic:
        yield NextStep("To see what the same bits would take", line.setting("--deterministic").words)
    if report.saved:
        yield NextStep("On the other machine", line.without("--save").setting("--against", report.saved).words)
    elif report.reproducible and report.stopped_by == "steps" and not line.has("--against"):
        yield NextStep("To compare the rest too", line.setting("--steps", "all").words)
    has_other_words = any("=".join(each).partition("=")[2].strip() for each in line.keeping("--versus").options)
    compares = has_other_words and not report.reproducible
    seeds = _over_seeds(line.keeping("--python", "-m", *["--versus"] * compares))
    yield NextStep("To see whether that is more than seed noise" if compares else "To measure seed noise", seeds.words)


def _over_seeds(line: CommandLine) -> CommandLine:
    """With the script's seed argument varied, or else the seeds that it sets itself."""
    arguments = tuple(
        "{seed}"
        if word.isdigit() and re.fullmatch(_SEED_NAME, before)
        else re.sub(rf"^({_SEED_NAME}=)\d+$", r"\1{seed}", word)
        for before, word in zip(("", *line.arguments), line.arguments, strict=False)
    )
    varied = replace(line, command="seeds", arguments=arguments)
    return varied.setting("--override-seeds") if arguments == line.arguments else varied


def after_seeds(report: SeedsReport, typed: CommandLine) -> list[NextStep]:
    return list(_after_seeds(report, typed.without("--fresh", "--retry-failed")))


def _after_seeds(report: SeedsReport, line: CommandLine) -> Iterator[NextStep]:
    statuses, codes = {run.status for run in report.every_run}, {finding.code for finding in report.findings}
    if "no-metric" in statuses and not report.count:
        named = line.without("--pattern").setting("--metric", report._nearest_metric or "NAME")
        yield NextStep("To read the same runs again and go on", named.words)
    elif statuses & {"failed", "no-metric"}:
        retry = line.without("--time-limit").setting("--retry-failed")
        yield NextStep("Once the cause is gone, to repeat the runs without a value", retry.words)
    elif "unfinished" in statuses:
        yield NextStep("To go on", line.words)
    elif report.seeding == "outside" and codes & {"seed-has-no-effect", "seed-is-fixed"}:
        yield NextStep("To vary the script's own seeds too", line.without("--study").setting("--override-seeds").words)
    elif "seed-has-no-effect" in codes:
        yield NextStep("Once the seed reaches the result", line.words)
    else:
        if (test := report.comparison) is None:
            yield NextStep("To see whether a change is more than this noise", line.setting("--versus", "ARGS").words)
        elif test.pairs < (needed := test.seeds_needed or 0) <= _MOST_SEEDS_SUGGESTED and not line.has("--seeds"):
            yield NextStep("To run the seeds that would settle it", line.setting("-n", str(needed)).words)
        yield NextStep("For a paper, without running again", line.setting("--format", "latex").words)


def after_measure(report: MeasureReport, typed: CommandLine, saved: Path | None) -> NextStep:
    run = replace(typed.keeping("--gpu", "--gpu-file", "--python"), command="run")
    if report.device == "cpu":
        return NextStep("To predict its time on a GPU", run.words)
    if report.gpu is None:
        return NextStep("To find the card's name in the catalog", ["gpus"])
    if report.predicted is None:
        return NextStep("To check this machine's CUDA stack", ["doctor"])
    run = run if run.has("--gpu", "--gpu-file") else run.setting("--gpu", report.gpu)
    if saved and can_calibrate(report.measured, report.predicted):
        return NextStep("To predict a like job from these figures", run.setting("--calibration", str(saved)).words)
    return NextStep("To see where the time goes, and what to change", run.words)
