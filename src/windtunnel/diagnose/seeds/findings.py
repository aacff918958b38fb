"""What the user should know before trusting the figures of a study."""

import os
import re
import shlex
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.seeds import PairedComparison
from windtunnel.diagnose.seeds.metrics import Metric, held_out_names
from windtunnel.diagnose.seeds.metrics.samples import normalise
from windtunnel.diagnose.seeds.outcome import RunOutcome
from windtunnel.diagnose.seeds.records import SeedingNote, sources
from windtunnel.diagnose.seeds.request import StudyRequest, metric_path

_NAMES_SHOWN = 3
_OWN_FOLDER = Fix("Give each run its own place, as in --output-dir {dir}, or from the variable WINDTUNNEL_RUN_DIR.")


def shared_files(request: StudyRequest, outcomes: list[RunOutcome]) -> Iterator[Finding]:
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


def changed_inputs(outcomes: list[RunOutcome]) -> Iterator[Finding]:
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


def _names(outcome: RunOutcome, *kinds: str) -> set[str]:
    return {note.name for note in outcome.notes if note.kind in kinds}


def _listed(paths: set[str]) -> str:
    names = sorted(path.removeprefix(os.path.join(os.getcwd(), "")) for path in paths)
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else "")


_LABELS_SHOWN = 6
_CODES_AND_FIXES = {
    "failed": ("run-failed", "Once the cause is gone, --retry-failed runs just these again."),
    "nan": ("run-diverged", "Report it beside the mean, which covers only the runs that did not diverge."),
    "no-metric": (
        "no-metric",
        "Say where the value is with --metric, --pattern or --metric-file. Finished runs are read again, not rerun.",
    ),
    "unfinished": ("run-unfinished", "The same command goes on with these."),
}


def missing_values(outcomes: list[RunOutcome]) -> Iterator[Finding]:
    alike = defaultdict(list)
    for outcome in outcomes:
        if outcome.result.status != "ok":
            alike[outcome.result.status, outcome.result.reason].append(outcome)
    for (status, reason), group in alike.items():
        code, fix = _CODES_AND_FIXES[status]
        log = group[0].result.log
        if log is None:
            reason = "not started, since the first runs gave no value"
            fix = "They start once the metric is found."
        yield Finding(code=code, severity="error", message=f"{_labels(group)}: {reason}.", fix=Fix(fix), file=log)


def doubtful_values(outcomes: list[RunOutcome]) -> Iterator[Finding]:
    alike, names = defaultdict(list), {}
    for outcome in outcomes:
        if outcome.reading:
            names[normalise(outcome.reading.name)] = outcome.reading.name
            if outcome.reading.doubt:
                alike[outcome.reading.doubt].append(outcome)
    for doubt, group in alike.items():
        yield Finding(code="nan-during-run", severity="warning", message=f"{_labels(group)}: {doubt}.")
    if len(names) > 1:
        yield Finding(
            code="mixed-metrics",
            severity="warning",
            message=f"The runs' values were read under different names: {', '.join(sorted(names.values()))}.",
            fix=Fix("Give --metric the full name."),
        )


def other_metrics(metric: Metric, outcomes: list[RunOutcome], *, is_printed: bool) -> Iterator[Finding]:
    """The value may not be the one that the user has in mind."""
    first = next((outcome for outcome in outcomes if outcome.reading), None)
    if first is None or first.reading is None or not is_printed:
        return
    if len(first.reading.splits) > 1:
        yield Finding(
            code="mixed-metrics",
            severity="warning",
            message=f"{metric.name} is printed for {' and for '.join(sorted(first.reading.splits))} under one name, "
            f"and all of those were read as one series. Seed {first.run.seed} gave `{first.reading.text}`.",
            fix=Fix(rf"Pick out the lines with a pattern, as in --pattern '(?i)test.*{metric.name}\W+([\d.]+)'."),
        )
    names = held_out_names(first.run.folder.log, metric) if metric.is_default else []
    if names and first.reading.name not in names:
        yield Finding(
            code="default-metric",
            severity="info",
            message=f"This is `{first.reading.name}`, since no metric was named. "
            f"The runs also print {', '.join(f'`{name}`' for name in names[:_LABELS_SHOWN])}.",
            fix=Fix(f"--metric {shlex.quote(names[0])} reads the same runs again, and repeats none."),
        )


def troubled_endings(outcomes: list[RunOutcome]) -> Iterator[Finding]:
    if full := [outcome for outcome in outcomes if outcome.ending and outcome.ending.disk_was_full]:
        yield Finding(
            code="disk-full",
            severity="warning",
            message=f"{_labels(full)}: the disk was full for a while, so the last lines of output may be missing.",
            fix=Fix("Check the end of the log. To run a seed again, delete its folder."),
        )
    left = {outcome.run: outcome.ending.left_running for outcome in outcomes if outcome.ending}
    if names := sorted({name for names in left.values() for name in names}):
        yield Finding(
            code="left-running",
            severity="warning",
            message=f"{_labels([outcome for outcome in outcomes if left.get(outcome.run)])}: the script ended while "
            f"{', '.join(names)} went on, which was then stopped. If that did the training, the value is not its last.",
            fix=Fix("Have the script wait for what it starts."),
        )


def repeated_attempts(outcomes: list[RunOutcome]) -> Iterator[Finding]:
    if again := [outcome for outcome in outcomes if outcome.result.attempts > 1]:
        message = f"{_labels(again)}: run again from the start. Earlier attempts are kept, as seed-N.attempt-M."
        yield Finding(code="run-repeated", severity="info", message=message)


def _labels(outcomes: list[RunOutcome]) -> str:
    parts = []
    for is_versus in (False, True):
        if seeds := [str(outcome.run.seed) for outcome in outcomes if bool(outcome.run.added) == is_versus]:
            more = f" and {len(seeds) - _LABELS_SHOWN} more" if seeds[_LABELS_SHOWN:] else ""
            listed = ", ".join(seeds[:_LABELS_SHOWN]) + more
            parts.append(f"seed{'s' if len(seeds) > 1 else ''} {listed}{' (versus)' if is_versus else ''}")
    return "; ".join(parts).capitalize()


def seed_without_effect(request: StudyRequest, outcomes: list[RunOutcome]) -> Iterator[Finding]:
    valued = [outcome for outcome in outcomes if outcome.result.status == "ok"]
    baseline = [outcome for outcome in valued if not outcome.run.added]
    versus = [outcome for outcome in valued if outcome.run.added]
    flat = [runs for runs in (baseline, versus) if len(runs) > 1 and len({run.result.value for run in runs}) == 1]
    fixed = None if request.seeding == "override" else _fixed_seed(flat[0] if flat else baseline)
    file, line = (fixed.file, fixed.line) if fixed else (None, None)
    cause = fixed and f"Every run calls {fixed.name}({fixed.value})"
    if flat:
        runs = flat[0]
        which = " of --versus" if runs is versus else ""
        message = f"Every seed{which} gave {runs[0].result.value:.6g}, so the spread measures nothing. "
        message += f"{cause}." if cause else "The seed never reaches the result, or too few digits are printed."
        fix = _fix(request, fixed)
        yield Finding(code="seed-has-no-effect", severity="warning", message=message, fix=fix, file=file, line=line)
    elif fixed:
        yield Finding(
            code="seed-is-fixed",
            # NumPy and `random` are often fixed on purpose, for a split. Torch draws the weights and the batches.
            severity="warning" if fixed.name.startswith("torch") else "info",
            message=f"{cause}, so what that generator draws from there on is no part of the spread.",
            fix=_fix(request, fixed),
            file=file,
            line=line,
        )


def _fixed_seed(outcomes: list[RunOutcome]) -> SeedingNote | None:
    """A call that has the last word on a generator, and is the same in every run.

    It may follow one that varies: a Trainer seeds with its default of 42, whatever the script did before.
    """
    for seeder in (r"torch\.(random\.)?manual_seed", r"numpy\.", r"random\.", r"torch\.cuda\."):
        calls = [
            [note for note in run.notes if note.kind == "seed" and re.match(seeder, note.name)] for run in outcomes
        ]
        if len(calls) > 1 and all(calls) and len({own[-1] for own in calls}) == 1:
            return calls[0][-1]
    return None


def _fix(request: StudyRequest, fixed: SeedingNote | None) -> Fix:
    if request.seeding == "placeholder":
        return Fix("Have the script seed its generators with the value that {seed} gives it.")
    if fixed:
        return Fix(
            "Pass the seed to the script, as in --seed {seed}, or add --override-seeds to vary its own seeds too."
        )
    return Fix(
        "Pass the seed to the script, as in --seed {seed}: a generator that it makes itself is out of our reach."
    )


def comparison_without_noise(comparison: PairedComparison | None) -> Iterator[Finding]:
    if comparison is None or comparison.pairs < 2:
        return
    is_constant = comparison.interval is None or comparison.interval[0] == comparison.interval[1]
    if is_constant and comparison.difference == 0:
        yield Finding(
            code="versus-has-no-effect",
            severity="warning",
            message="Both settings gave the same value on every seed.",
            fix=Fix("--versus adds its arguments at the end. Check that the script reads them, and lets the last win."),
        )
    elif is_constant and comparison.significant:
        yield Finding(
            code="constant-difference",
            severity="warning",
            message="The difference is the same on every seed. If that comes from rounding, the test is too sure.",
            fix=Fix("Print the metric with more digits."),
        )


def find_all(request: StudyRequest, outcomes: list[RunOutcome], comparison: PairedComparison | None) -> list[Finding]:
    return [
        *missing_values(outcomes),
        *seed_without_effect(request, outcomes),
        *comparison_without_noise(comparison),
        *doubtful_values(outcomes),
        *other_metrics(request.metric, outcomes, is_printed=request.metric_file is None),
        *troubled_endings(outcomes),
        *repeated_attempts(outcomes),
        *shared_files(request, outcomes),
        *changed_inputs(outcomes),
    ]
