"""A seed or a setting that moves less than the user thinks."""

import re
from collections.abc import Iterator

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.seeds import Comparison
from windtunnel.diagnose.seeds.outcome import Outcome
from windtunnel.diagnose.seeds.records import Note
from windtunnel.diagnose.seeds.request import Request


def seed_without_effect(request: Request, outcomes: list[Outcome]) -> Iterator[Finding]:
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


def _fixed_seed(outcomes: list[Outcome]) -> Note | None:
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


def _fix(request: Request, fixed: Note | None) -> Fix:
    if request.seeding == "placeholder":
        return Fix("Have the script seed its generators with the value that {seed} gives it.")
    if fixed:
        return Fix(
            "Pass the seed to the script, as in --seed {seed}, or add --override-seeds to vary its own seeds too."
        )
    return Fix(
        "Pass the seed to the script, as in --seed {seed}: a generator that it makes itself is out of our reach."
    )


def comparison_without_noise(comparison: Comparison | None) -> Iterator[Finding]:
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
