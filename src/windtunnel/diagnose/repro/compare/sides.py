"""Getting the two sides of a comparison."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from windtunnel.core.errors import NoVerdictError
from windtunnel.diagnose.repro.compare.expectation import Expected, expect_across_settings, expect_across_setups
from windtunnel.diagnose.repro.compare.history import History, history_of
from windtunnel.diagnose.repro.compare.verdict import find_offset
from windtunnel.diagnose.repro.leftovers import accesses_to, files_left
from windtunnel.diagnose.repro.records import Run
from windtunnel.diagnose.repro.request import Horizon
from windtunnel.diagnose.repro.runner import Conditions, Runner

_ASKS_TO_RESUME = re.compile("resum|restor|continu|ckpt|checkpoint|load", re.IGNORECASE)


@dataclass(frozen=True)
class Sides:
    first: History
    second: History
    run: Run
    """The one made here with the script's own arguments."""
    expectation: tuple[Expected, str]
    offset: int = 0
    """The steps of the first that the second skipped."""


def against_saved(runner: Runner, base: Conditions, saved: History) -> Sides:
    steps = min(len(saved.steps), runner.horizon.steps or len(saved.steps))
    run = runner.run("the script as it is", replace(base, horizon=Horizon(steps, None)))
    here = history_of(run, runner.request.job)
    return Sides(saved, here, run, expect_across_setups(saved, here))


def versus_setting(runner: Runner, base: Conditions, arguments: tuple[str, ...]) -> Sides:
    """The second setting gets the first run's files if it asks for them, as a resumed run does."""
    job, layer = runner.request.job, runner.folder / "whole"
    run = runner.run("the script as it is", replace(base, layer=layer))
    first, other = history_of(run, job), replace(base, extra_arguments=arguments)
    if (resumed := _resume(runner, other, run, layer)) is None:
        second = history_of(runner.run("the other setting", other), job, arguments)
        offset = find_offset(first, second, has_read_leftovers=False)
    else:
        if _offset_of(first, resumed, runner) >= len(first.steps):
            resumed = _resume_from_half(runner, base, other, len(first.steps))
        second, offset = history_of(resumed, job, arguments), _offset_of(first, resumed, runner)
    if offset >= len(first.steps):
        raise NoVerdictError("The second setting starts where the first one ends, so they have no step in common.")
    return Sides(first, second, run, expect_across_settings(first, second, is_resumed=bool(offset or resumed)), offset)


def _offset_of(first: History, resumed: Run, runner: Runner) -> int:
    if not resumed.steps():
        return len(first.steps)
    return find_offset(first, history_of(resumed, runner.request.job), has_read_leftovers=True)


def _resume(runner: Runner, other: Conditions, whole: Run, layer: Path) -> Run | None:
    """The second setting, run among the first run's files, if that is what it is for."""
    left, words = files_left(layer), " ".join(other.extra_arguments)
    names_a_file = any(Path(path).name in words or f"{Path(path).parent.name}" in words.split() for path in left)
    if not left or not (names_a_file or not words or _ASKS_TO_RESUME.search(words)):
        return None
    run = runner.run("the other setting, among the first run's files", replace(other, layer=layer))
    return run if any(note["step"] == 1 for note in accesses_to(run, left)) else None


def _resume_from_half(runner: Runner, base: Conditions, other: Conditions, steps: int) -> Run:
    """The last checkpoint leaves nothing to compare, so break a run off, as a crash would, and resume that."""
    layer = runner.folder / "broken"
    runner.run("broken off half way", replace(base, layer=layer, horizon=Horizon(steps // 2 + 1, None)))
    if not files_left(layer):
        raise NoVerdictError(
            "The script saves only at its end, so a resumed run has no step in common with an unbroken one. "
            "Save a checkpoint part of the way, too."
        )
    return runner.run("resumed from there", replace(other, layer=layer))
