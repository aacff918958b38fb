"""`windtunnel seeds`."""

from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer, invocation
from windtunnel.cli.options import script
from windtunnel.cli.options.script import (
    ModuleOption,
    PythonOption,
    ScriptWords,
    TimeLimitOption,
    choose_job,
    make_limits,
    split_words,
)
from windtunnel.cli.suggestions.real_runs import after_seeds
from windtunnel.core.errors import InputError
from windtunnel.render.seeds import show_latex, show_markdown, show_seeds
from windtunnel.render.waiting import activity
from windtunnel.runtime.interpreter import check_system

SETTINGS = script.SETTINGS

_METRIC, _STUDY, _PLACE = "The metric", "The study", "Where it runs"


class Pick(Enum):
    last = "last"
    min = "min"
    max = "max"


class Form(Enum):
    markdown = "markdown"
    latex = "latex"


def seeds(
    words: ScriptWords = None,
    count: Annotated[
        int | None, typer.Option("-n", metavar="N", help="How many seeds, counted from 0. Default: 5.")
    ] = None,
    listed: Annotated[
        str | None, typer.Option("--seeds", metavar="LIST", help="These seeds instead, such as 1,2,3 or 41-45.")
    ] = None,
    versus: Annotated[
        str | None, typer.Option(metavar="ARGS", help="Compare with these arguments added, on the same seeds.")
    ] = None,
    override_seeds: Annotated[
        bool, typer.Option("--override-seeds", help="Also vary the seeds that the script sets itself.")
    ] = False,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The value's name. Default: loss.", rich_help_panel=_METRIC)
    ] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Find it by this expression's group.", rich_help_panel=_METRIC)
    ] = None,
    metric_file: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Read it from a JSON, CSV or TensorBoard file.", rich_help_panel=_METRIC),
    ] = None,
    pick: Annotated[
        Pick,
        typer.Option(
            metavar="last|min|max",
            case_sensitive=False,
            help="Which of a run's values counts.",
            rich_help_panel=_METRIC,
        ),
    ] = Pick.last,
    study: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Its folder. Default: one in windtunnel-seeds.", rich_help_panel=_STUDY),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start anew, not resume.", rich_help_panel=_STUDY)] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Repeat runs that failed or gave no value.", rich_help_panel=_STUDY)
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs at a time, one GPU each where there are several.", rich_help_panel=_PLACE),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Send the runs to Slurm.", rich_help_panel=_PLACE)] = False,
    sbatch: Annotated[
        str | None,
        typer.Option(metavar="OPTIONS", help='What a run asks Slurm for: "--gpus=1 -t 60".', rich_help_panel=_PLACE),
    ] = None,
    module: ModuleOption = None,
    python: PythonOption = None,
    time_limit: TimeLimitOption = None,
    form: Annotated[
        Form | None,
        typer.Option(
            "--format", metavar="markdown|latex", case_sensitive=False, help="Print a table for a paper instead."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure seed noise, and say whether a difference is real.

    Example: windtunnel seeds -n 5 --metric loss train.py --seed {seed}

    {seed} and {dir} become a run's seed and its own folder. With no {seed}, the seed is set from outside.
    """
    check_system()
    # Late, since these need POSIX.
    from windtunnel.diagnose.seeds.request import Request, choose_metric, choose_seeds
    from windtunnel.diagnose.seeds.slurm import choose_sbatch_options
    from windtunnel.diagnose.seeds.study import run_study

    if form and as_json:
        raise InputError("Give --format or --json, not both.")
    request = Request(
        job=choose_job(words, module),
        seeds=choose_seeds(count, listed),
        metric=choose_metric(metric, pattern, pick.value),
        metric_file=metric_file,
        versus=None if versus is None else split_words(versus, "--versus"),
        override_seeds=override_seeds,
        python=python,
        study=study,
        fresh=fresh,
        retry_failed=retry_failed,
        jobs=jobs,
        time_limit_seconds=make_limits(time_limit, None).seconds,
        sbatch=choose_sbatch_options(split_words(sbatch or "", "--sbatch"), uses_slurm=slurm),
    )
    with activity() as tell:
        report = run_study(request, tell)
    if form:
        answer("seeds", report, show_latex if form is Form.latex else show_markdown, as_json=False)
    next_steps = after_seeds(report, invocation.get().line)
    answer("seeds", report, partial(show_seeds, next_steps=next_steps), as_json=as_json)
