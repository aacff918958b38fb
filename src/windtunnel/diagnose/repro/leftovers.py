"""Whether a run is changed by the files that an earlier one left behind."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.common import Finding
from windtunnel.core.results.repro import Cause
from windtunnel.diagnose.repro.causes import Explanation
from windtunnel.diagnose.repro.experiments import Trial
from windtunnel.diagnose.repro.parting import describe, find_parting
from windtunnel.diagnose.repro.records import Run
from windtunnel.diagnose.repro.runner import Conditions, Runner
from windtunnel.runtime.sandbox import written_paths

_FIX = "if args.resume: ...  # load only when asked, or give each run its own folder"
_TELLING = {"read": 0, "look": 1, "list": 2}


def files_left(layer: Path) -> set[str]:
    temporary = (str(path) for path in (layer / "tmp").rglob("*") if path.is_file())
    return {*(path for path, _ in written_paths(layer)), *temporary}


def accesses_to(run: Run, left: set[str]) -> list[dict[str, Any]]:
    """The script's uses of these files, reads first, then looks at them, then listings of their folders."""
    folders = {os.path.dirname(path) for path in left}
    found = [
        note
        for note in run.notes["access"]
        if os.path.realpath(note["path"]) in (folders if note["how"] == "list" else left)
    ]
    return sorted(found, key=lambda note: (note["step"], _TELLING[note["how"]]))


def try_leftovers(runner: Runner, conditions: Conditions, clean: Run) -> Explanation | Finding | None:
    """`clean` ran under these conditions, and agreed with another run. Now run again among the files that it left."""
    if conditions.layer is None or not (left := files_left(conditions.layer)):
        return None
    try:
        again = runner.run("among the files that a run leaves", replace(conditions, is_experiment=True))
    except NoVerdictError as error:
        message = f"A second run in the same folder does not finish. {str(error).rpartition('. ')[0]}."
        return Finding(code="rerun-fails", severity="warning", message=message, file=error.file, line=error.line)
    if (parting := find_parting(clean, again)) is None or not parting.is_computed:
        return None
    divergence = describe(parting, clean, again)
    access = next(iter(accesses_to(again, left)), None)
    what = os.path.relpath(access["path"]) if access else "a file"
    cause = Cause(
        kind="external-state",
        file=access["file"] if access else divergence.file,
        line=access["line"] if access else divergence.line,
        confirmed=access is not None,  # Else the difference may be a rare race.
        message=f"The script finds {what} as an earlier run left it, so each run depends on the one before.",
        experiment="Runs that start from the same files agree. One that follows another does not.",
        fix=_FIX,
    )
    return Explanation(cause, divergence)


def blame_real_files(trial: Trial) -> Explanation:
    """For a first run that wrote real files, and differs from two later ones that agree."""
    assert trial.parting is not None
    divergence = describe(trial.parting, trial.first, trial.second)
    before = {note["path"]: note["version"] for note in reversed(trial.first.notes["access"])}
    changed = (note for note in trial.second.notes["access"] if before.get(note["path"]) != note["version"])
    access: dict[str, Any] = next(changed, {"file": divergence.file, "line": divergence.line})
    cause = Cause(
        kind="external-state",
        file=access["file"],
        line=access["line"],
        confirmed=False,  # We cannot take real files back.
        message="Only the first run differs. It could write real files, such as a cache, that the later ones found.",
        experiment="The second and third runs agree.",
        fix="# seed again once the cache is made or loaded, or leave out --allow-write",
    )
    return Explanation(cause, divergence)
