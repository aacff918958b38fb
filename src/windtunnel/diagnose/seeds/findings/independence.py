"""Runs that touch each other, or differ in more than the seed."""

import os
import zlib
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.diagnose.seeds.orders import metric_path
from windtunnel.diagnose.seeds.outcome import Outcome
from windtunnel.diagnose.seeds.records import sources
from windtunnel.diagnose.seeds.request import Request

_NAMES_SHOWN = 3
_OWN_FOLDER = Fix("Give each run its own place, as in --output-dir {dir}, or from the variable WINDTUNNEL_RUN_DIR.")


def shared_files(request: Request, outcomes: list[Outcome]) -> Iterator[Finding]:
    writers = Counter(name for outcome in outcomes for name in _names(outcome, "write", "rewrite"))
    # A copy of the metric file is kept for each run, and a temporary file that is gone was no loss.
    kept = {path for outcome in outcomes if (path := metric_path(outcome.run, request))}
    shared = {name for name, count in writers.items() if count > 1 and os.path.exists(name)}
    shared = {name for name in shared if name not in kept and not any(fnmatch(name, path) for path in kept)}
    carried = shared & {name for outcome in outcomes for name in _names(outcome, "rewrite")}
    if carried:
        message = (
            f"Runs read {_listed(carried)}, which other runs write. "
            "If one resumed from another's checkpoint, they are not independent, and the figures are wrong."
        )
        yield Finding(code="runs-share-state", severity="warning", message=message, fix=_OWN_FOLDER)
    if overwritten := shared - carried:
        message = f"Several runs wrote {_listed(overwritten)}, so only the last one's is left."
        yield Finding(code="runs-overwrite", severity="warning", message=message, fix=_OWN_FOLDER)


def changed_inputs(outcomes: list[Outcome]) -> Iterator[Finding]:
    notes = {note for outcome in outcomes for note in outcome.notes}
    versions = Counter(path for path, _ in sources(notes))
    fix = Fix("If that can affect the result, start again with --fresh.")
    if edited := {name for name, count in versions.items() if count > 1}:
        message = f"{_listed(edited)} changed between one run and another, so they did not all run the same code."
        yield Finding(code="code-differs", severity="warning", message=message, fix=fix)
    if data := {path for path, version in sources(notes, "data") if _version_of(path) not in (None, version)}:
        message = f"{_listed(data)} changed after a run had read it, so the figures may be those of older data."
        yield Finding(code="data-changed", severity="warning", message=message, fix=fix)
    reused = {note for outcome in outcomes if outcome.result.reused for note in outcome.notes}
    if variables := {note.name for note in reused if note.kind == "variable" and note.value != _digest_of(note.name)}:
        message = f"The code reads {', '.join(sorted(variables))}, which had another value when earlier runs were made."
        yield Finding(code="environment-changed", severity="warning", message=message, fix=fix)


def _version_of(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


def _digest_of(variable: str) -> str:
    return str(zlib.crc32(os.fsencode(os.environ.get(variable, ""))))


def _names(outcome: Outcome, *kinds: str) -> set[str]:
    return {note.name for note in outcome.notes if note.kind in kinds}


def _listed(paths: set[str]) -> str:
    names = sorted(path.removeprefix(os.path.join(os.getcwd(), "")) for path in paths)
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else "")
