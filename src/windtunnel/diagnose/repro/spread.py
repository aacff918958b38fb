"""The spread between runs of one seed, beside the spread across seeds from a saved `seeds` study."""

import math
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.repro import SeedSpread
from windtunnel.core.results.seeds import SavedStudy, read_study, saved_studies
from windtunnel.diagnose.repro.records import Run
from windtunnel.diagnose.repro.request import Request

MetricReader = Callable[[SavedStudy, Path], float | None]
"""The study's metric in a run's output."""


def find_study(request: Request) -> tuple[Path, SavedStudy] | None:
    """The one named, else the latest finished one of the same command."""
    if request.study:
        study = read_study(request.study)
        if study.baseline.std is None:
            raise InputError(f"The study {request.study} has no spread yet. Finish it with `windtunnel seeds`.")
        return request.study, study
    matching = (entry for entry in saved_studies(Path.cwd()) if _is_of(entry[1], request))
    return next((entry for entry in matching if entry[1].baseline.std is not None), None)


def _is_of(study: SavedStudy, request: Request) -> bool:
    job = request.job
    if study.module != job.module or os.path.abspath(study.script or "") != os.path.abspath(job.script or ""):
        return False
    if study.runner != job.shared_runner or [*filter(_is_fixed, study.variables)] != [
        *filter(_is_fixed, job.variables)
    ]:
        return False
    # A word with a placeholder stands for any value, and it may be left out together with its option.
    free = {at for at, word in enumerate(study.arguments) if not _is_fixed(word)}
    options = {
        at - 1 for at in free if at and study.arguments[at - 1].startswith("-") and study.arguments[at][0] != "-"
    }
    if len(study.arguments) == len(job.arguments):
        return all(at in free or word == job.arguments[at] for at, word in enumerate(study.arguments))
    return tuple(word for at, word in enumerate(study.arguments) if at not in free | options) == job.arguments


def _is_fixed(word: str) -> bool:
    return "{seed}" not in word and "{dir}" not in word


def compare_spreads(found: tuple[Path, SavedStudy], runs: Sequence[Run], read: MetricReader) -> SeedSpread | Finding:
    folder, study = found
    if runs[0].was_cut:
        message = "The seeds study ran to the end and these runs did not, so their spreads cannot be compared."
        return Finding(code="no-spread", severity="info", message=message, fix=Fix("--steps all"))
    values = [value for run in runs if (value := read(study, run.output)) is not None and math.isfinite(value)]
    if len(values) < 2 or study.baseline.std is None:
        message = f"These runs did not print the seeds study's metric, {study.metric}, so no spread is shown."
        return Finding(code="no-spread", severity="info", message=message)
    return SeedSpread(
        study=str(folder),
        metric=study.metric,
        same_seed_std=statistics.stdev(values),
        same_seed_runs=len(values),
        across_seeds_std=study.baseline.std,
        seeds=study.baseline.count,
    )
