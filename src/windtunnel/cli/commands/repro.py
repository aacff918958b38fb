"""`windtunnel repro`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer, invocation
from windtunnel.cli.options import script
from windtunnel.cli.options.script import (
    AllowWriteOption,
    HostMemoryOption,
    ModuleOption,
    PythonOption,
    ScriptWords,
    TimeLimitOption,
    choose_job,
    make_limits,
    split_words,
)
from windtunnel.cli.suggestions.real_runs import after_repro
from windtunnel.core.units.numbers import parse_number
from windtunnel.render.repro import show_repro
from windtunnel.render.waiting import activity

SETTINGS = script.SETTINGS

_COMPARE = "Compare machines or settings"


def repro(
    words: ScriptWords = None,
    runs: Annotated[int, typer.Option(metavar="N", help="How many runs to compare.")] = 2,
    steps: Annotated[
        str, typer.Option(metavar="auto|N|all", help="2000 steps or a minute, at most N steps, or the whole script.")
    ] = "auto",
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Seed all and use deterministic kernels; say what that costs.")
    ] = False,
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A `seeds` study to compare with. Default: this command's.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save this run, for --against.", rich_help_panel=_COMPARE)
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with a saved run.", rich_help_panel=_COMPARE)
    ] = None,
    versus: Annotated[
        str | None, typer.Option(metavar="ARGS", help="Compare with these arguments added.", rich_help_panel=_COMPARE)
    ] = None,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="GAP", help="The relative gap allowed. Default: by precision.", rich_help_panel=_COMPARE),
    ] = None,
    module: ModuleOption = None,
    python: PythonOption = None,
    allow_write: AllowWriteOption = None,
    time_limit: TimeLimitOption = None,
    host_memory: HostMemoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a script twice, and find the line where the runs part and why.

    Example: windtunnel repro train.py --epochs 2

    The script really runs, and its writes go to a scratch folder. For ranks: windtunnel repro torchrun ... train.py
    """
    # Late, so that `windtunnel --help` does not wait for these.
    from windtunnel.diagnose.repro.check import check
    from windtunnel.diagnose.repro.request import Request, parse_horizon
    from windtunnel.diagnose.seeds.metrics import read_printed_metric

    request = Request(
        job=choose_job(words, module),
        python=python,
        runs=runs,
        horizon=parse_horizon(steps),
        deterministic=deterministic,
        save=save,
        against=against,
        versus=None if versus is None else split_words(versus, "--versus"),
        tolerance=None if tolerance is None else parse_number(tolerance),
        study=study,
        limits=make_limits(time_limit, host_memory),
        allow_write=tuple(allow_write or ()),
    )
    with activity() as tell:
        report = check(request, tell, read_printed_metric)
    next_steps = after_repro(report, invocation.get().line)
    answer("repro", report, partial(show_repro, next_steps=next_steps), as_json=as_json)
