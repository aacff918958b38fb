"""Print the tables of docs/time.md from the package's constants, and draw docs/time.svg."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from fit import read_folders
from jobs import estimate, job_observations, other_observations
from observations import Observation
from plot import draw
from solver import Tree, log_errors
from stages import Stage, leave_each_card_out, load_stages

from windtunnel.analysis.timing.constants import FITTED_FILE

_PLOT = Path(__file__).resolve().parents[1] / "docs" / "time.svg"


def main() -> None:
    folders = read_folders(__doc__)
    sets = job_observations(*folders) | other_observations(*folders)
    report(json.loads(FITTED_FILE.read_text()), load_stages(*folders), sets)


def report(tree: Tree, stages: list[Stage], sets: dict[str, list[Observation]]) -> None:
    _print_table(["Set", "Rows", "Mean error", "Worst", "Median, signed", "Inside the range"], _job_rows(tree, sets))
    points = {name: [(each.seconds, estimate(each).step_seconds) for each in rows] for name, rows in sets.items()}
    _PLOT.write_text(draw(points))
    rows = ([stage.name, len(stage.observations), _mean(tree, stage.observations)] for stage in stages)
    _print_table(["Measurements", "Rows", "Mean error"], rows)
    trees = leave_each_card_out(tree, stages)
    rows = ([gpu, *(_left_out(tree, trees[gpu], stage, gpu) for stage in stages)] for gpu in sorted(trees))
    _print_table(["Card", *(stage.name for stage in stages)], rows)


def _job_rows(tree: Tree, sets: dict[str, list[Observation]]) -> Iterable[list[object]]:
    for name, rows in sets.items():
        errors = np.expm1(log_errors(tree, rows))
        ranges = ((estimate(each).step_seconds_range, each.seconds) for each in rows)
        inside = sum(low <= seconds <= high for (low, high), seconds in ranges)
        yield [
            name,
            len(rows),
            *(f"{each:.1%}" for each in (abs(errors).mean(), abs(errors).max())),
            f"{np.median(errors):+.1%}",
            inside,
        ]


def _left_out(tree: Tree, without: Tree, stage: Stage, gpu: str) -> str:
    rows = [each for each in stage.observations if each.gpu == gpu]
    return f"{_mean(without, rows)} ({_mean(tree, rows)})" if rows else ""


def _mean(tree: Tree, rows: list[Observation]) -> str:
    return f"{abs(np.expm1(log_errors(tree, rows))).mean():.0%}"


def _print_table(heading: list[str], rows: Iterable[list[object]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


if __name__ == "__main__":
    main()
