"""The commands as functions. Each returns the result that `--json` would print, and prints no report.

Keywords are the command's options, with `_` for `-`: `gpu="l4"`, `total_steps=5000`, `compare=True`. A list repeats
its option, and `--try` is `try_`. In place of an error message, `InputError` or `NoVerdictError` is raised.
"""

import html
import os
import re
from collections.abc import Iterator
from typing import Any, cast

from windtunnel.cli import call
from windtunnel.cli.app import repeatable_options
from windtunnel.core.errors import InputError
from windtunnel.core.results.cost import CostReport
from windtunnel.core.results.doctor import DoctorReport
from windtunnel.core.results.oom import OomReport
from windtunnel.core.results.plan import PlanReport
from windtunnel.core.results.repro import ReproReport
from windtunnel.core.results.run import RunReport
from windtunnel.core.results.seeds import SeedsReport
from windtunnel.render.html import cost_page, run_page

PathLike = str | os.PathLike[str]


def rehearse(script: PathLike, *arguments: object, **options: object) -> RunReport:
    """Rehearse a script with its arguments: `rehearse("train.py", "--batch-size", 8, gpu="l4").memory.fits`."""
    return cast(RunReport, _call("run", options, script, *arguments))


def rehearse_model(model: PathLike, **options: object) -> PlanReport:
    """Rehearse a model for which there is no script yet."""
    return cast(PlanReport, _call("plan", options, model))


def estimate_cost(**options: object) -> CostReport:
    """Time and cost from a run's size: `estimate_cost(params="7B", tokens="1T", gpus=64).total`."""
    return cast(CostReport, _call("cost", options))


def find_divergence(script: PathLike, *arguments: object, **options: object) -> ReproReport:
    """Run a script twice, and find why the runs differ."""
    return cast(ReproReport, _call("repro", options, script, *arguments))


def run_seeds(script: PathLike, *arguments: object, **options: object) -> SeedsReport:
    """Run a script with several seeds, and give the spread of its result."""
    return cast(SeedsReport, _call("seeds", options, script, *arguments))


def check_stack(file: PathLike | None = None, **options: object) -> DoctorReport:
    """Check this machine's CUDA stack, a pasted one or a planned one."""
    return cast(DoctorReport, _call("doctor", options, *filter(None, [file])))


def explain_oom(file: PathLike | None = None, **options: object) -> OomReport:
    """Explain an out-of-memory error from a log or a snapshot."""
    return cast(OomReport, _call("oom", options, *filter(None, [file])))


def _call(command: str, options: dict[str, object], *words: object) -> object:
    return call([command, *_as_words(options, repeatable_options(command)), "--", *map(str, words)])


def _as_words(options: dict[str, object], repeatable: set[str]) -> Iterator[str]:
    for name, given in options.items():
        option = "-" * min(len(name), 2) + name.rstrip("_").replace("_", "-")
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) > 1 and option not in repeatable:
            raise InputError(f"{name} takes one value, not a list.")
        for value in values:
            if value is True:
                yield option
            elif value is not None and value is not False:
                yield from (option, _as_text(value))


def _as_text(value: object) -> str:
    """As typed, 1.234 can be a thousand and more."""
    text = str(value)
    return f"{text}0" if isinstance(value, float) and re.fullmatch(r"\d+\.\d{3}", text) else text


def _show_in_notebooks(kind: Any, make_page: Any) -> None:
    """In a frame, so that the page's style and the notebook's stay apart. Results cannot import a renderer."""
    frame = '<iframe sandbox srcdoc="{}" style="width: 100%; height: 42rem; border: 0"></iframe>'
    kind._repr_html_ = lambda report: frame.format(html.escape(make_page(report)))


_show_in_notebooks(RunReport, run_page)
_show_in_notebooks(CostReport, cost_page)
