"""From the outcome of the experiments to causes with their lines, and to what kind of difference it is."""

import ast
import contextlib
import linecache
from dataclasses import dataclass

import msgspec

from windtunnel.core.results.repro import Cause, Divergence, Nature, Size
from windtunnel.diagnose.repro.catalog import SOURCES
from windtunnel.diagnose.repro.experiments import Culprit, Experiments, Outcome, Trial
from windtunnel.diagnose.repro.parting import describe
from windtunnel.diagnose.repro.suspects import sightings_before

Place = tuple[str | None, int | None]

# The largest relative difference that is still only a sum taken in another order, by dtype.
_LAST_DIGITS = {
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 1e-3,
    "complex64": 1e-3,
    "float16": 0.03,
    "bfloat16": 0.2,
}
_AT_THE_OPERATOR = {"torch-global": "random", "empty": "empty", "kernel": "compute", "cpu-threads": "compute"}


@dataclass(frozen=True)
class Explanation:
    """A cause, with the difference that it makes."""

    cause: Cause
    divergence: Divergence


def is_logged_timing(culprit: Culprit) -> bool:
    parting = culprit.before.parting
    return culprit.pin.what == "clock" and parting is not None and parting.reaches == "read" and not parting.is_computed


def explain(outcome: Outcome, experiments: Experiments) -> list[Explanation]:
    found = [_confirmed(culprit, outcome, experiments) for culprit in outcome.culprits if not is_logged_timing(culprit)]
    return found if outcome.last.parting is None else [*found, _unconfirmed(outcome, experiments)]


def nature_of(explanations: list[Explanation]) -> Nature:
    natures = {_nature(explanation) for explanation in explanations}
    return "leak" if "leak" in natures else "unknown" if "unknown" in natures else "kernel-noise"


def _nature(explanation: Explanation) -> Nature:
    kind, size = explanation.cause.kind, explanation.divergence.size
    if kind != "nondeterministic-kernel":
        return "unknown" if kind == "unknown" else "leak"
    if size is None:
        return "unknown"
    # Writes to the same index race too, and then whole values differ.
    return "kernel-noise" if size.relative <= _LAST_DIGITS.get(explanation.divergence.dtype or "", 0) else "leak"


def _divergence(trial: Trial, experiments: Experiments, *, of_kernel: bool) -> tuple[Divergence, bool]:
    """And whether the kernel was seen to vary on the very same inputs."""
    assert trial.parting is not None
    divergence = describe(trial.parting, trial.first, trial.second)
    if of_kernel and (variation := experiments.repeat_kernel(trial)):
        return msgspec.structs.replace(divergence, size=msgspec.convert(variation, Size), same_inputs=True), True
    return divergence, False


def _confirmed(culprit: Culprit, outcome: Outcome, experiments: Experiments) -> Explanation:
    source = SOURCES[culprit.pin.what]
    divergence, _ = _divergence(culprit.before, experiments, of_kernel=source.kind == "nondeterministic-kernel")
    place, message = _place(culprit, outcome.last, experiments), source.message
    if place is None:
        place = (divergence.file, divergence.line)
        message += " No line of yours was seen to use it, so this is where it first shows. A library may be using it."
    is_only = len(outcome.culprits) == 1 and outcome.last.parting is None
    experiment = f"With {source.pinned}, {'the runs agree' if is_only else 'this difference goes'}."
    file, line = place
    cause = Cause(
        kind=source.kind, file=file, line=line, confirmed=True, message=message, experiment=experiment, fix=source.fix
    )
    return Explanation(cause, divergence)


def _place(culprit: Culprit, last: Trial, experiments: Experiments) -> Place | None:
    pin, parting = culprit.pin, culprit.before.parting
    assert parting is not None
    if pin.what == "unordered-loader":
        return pin.file, _line_of_keyword(pin.file, pin.line, "in_order")
    if SOURCES[pin.what].scope == "line":
        return pin.file, pin.line
    if parting.site and parting.site.role == _AT_THE_OPERATOR.get(pin.what):
        return parting.site.file, parting.site.line
    sightings = sightings_before(parting, culprit.before.second)
    lines = [sighting for sighting in sightings if sighting.what == pin.what and sighting.file]
    # Libraries use sets out of our sight, so even a single line must show that it matters.
    is_doubtful = len(lines) > (0 if SOURCES[pin.what].kind == "hash-order" else 1)
    if is_doubtful and pin.what not in ("torch-global", "kernel"):
        lines = list(filter(None, [experiments.first_line_that_matters(culprit, lines, last)]))
    return (lines[0].file, lines[0].line) if lines else None


def _line_of_keyword(file: str | None, line: int | None, keyword: str) -> int | None:
    """A call that spans lines is known by its first, and the user wants the one with the argument."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file or "")))):
            if isinstance(node, ast.Call) and node.lineno <= (line or 0) <= (node.end_lineno or 0):
                for argument in (argument for argument in node.keywords if argument.arg == keyword):
                    return argument.lineno
    return line


def _unconfirmed(outcome: Outcome, experiments: Experiments) -> Explanation:
    trial = outcome.last
    assert trial.parting is not None
    divergence, varies = _divergence(trial, experiments, of_kernel=trial.parting.has_same_inputs)
    if varies:
        cause = Cause(
            kind="nondeterministic-kernel",
            file=divergence.file,
            line=divergence.line,
            confirmed=False,
            message="This kernel gives other outputs for the same inputs, and has no deterministic form in this torch.",
            experiment="It varied when it was repeated on the same inputs, and no switch stopped that.",
            fix="# use another operator here, or run this one on the CPU",
        )
        return Explanation(cause, divergence)
    return Explanation(_changed_file(trial) or _unknown(outcome, divergence), divergence)


def _changed_file(trial: Trial) -> Cause | None:
    versions = {note["path"]: note["version"] for note in trial.first.notes["access"] if note["how"] == "read"}
    written = {*trial.first.guard.diverted, *trial.second.guard.diverted}
    for note in trial.second.notes["access"]:
        path = note["path"]
        if note["how"] == "read" and path not in written and versions.get(path, note["version"]) != note["version"]:
            return Cause(
                kind="external-state",
                file=note["file"],
                line=note["line"],
                confirmed=False,
                message=f"This reads {path}, which changed between the two runs.",
                fix="# read a copy that nothing else writes to",
            )
    return None


def _unknown(outcome: Outcome, divergence: Divergence) -> Cause:
    trial = outcome.last
    assert trial.parting is not None
    ruled_out: list[str] = list(dict.fromkeys(SOURCES[pin.what].kind for pin in outcome.ruled_out))
    outside = [
        sighting
        for sighting in sightings_before(trial.parting, trial.second)
        if sighting.what in ("program", "network") and sighting.file and sighting.through != "import"
    ]
    message = "No source that can be pinned explains this difference."
    if not ruled_out:
        message = "The experiments could not go further: the script did not run with the suspects pinned."
    leads = [
        f" {SOURCES[lead.what].message.removesuffix(' here.')} at {lead.file}:{lead.line}." for lead in outside[-2:]
    ]
    message += "".join(leads) or " Native code with its own generator or threads is the usual reason."
    return Cause(
        kind="unknown",
        file=divergence.file,
        line=divergence.line,
        confirmed=False,
        message=message,
        ruled_out=ruled_out,
    )
