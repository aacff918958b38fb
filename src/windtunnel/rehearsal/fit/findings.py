"""Why a search ended short of an exact answer."""

from collections.abc import Iterator

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import Fit


def fit_findings(fit: Fit) -> Iterator[Finding]:
    values = sorted(trial.value for trial in fit.trials)
    if fit.limited_by == "no-effect":
        yield Finding(
            code=Code.FIT_NO_EFFECT,
            severity="error",
            message=f"{fit.option} does not change memory: it is the same from {values[0]:,} to {values[-1]:,}.",
            fix=Fix(
                "Name the option that sets the batch of one forward pass on one GPU. "
                "The script may ignore this one, override it from a file, or use it only to accumulate gradients."
            ),
        )
    elif fit.limited_by == "levels-off":
        yield Finding(
            code=Code.FIT_LEVELS_OFF,
            severity="warning",
            message=f"Memory stops growing with {fit.option}, so the card was never full. "
            "Most often the data is then smaller than one batch, or the script caps the batch.",
            fix=Fix("Rehearse with more data, or repeat what you have."),
        )
    elif fit.limited_by == "failure":
        failed = min(
            (trial for trial in fit.trials if trial.outcome == "failed" and trial.value > (fit.largest or 0)),
            key=lambda trial: trial.value,
        )
        yield Finding(
            code=Code.FIT_VALUE_FAILED,
            severity="warning",
            message=f"At {failed.value:,} there was no verdict, so from then on only powers of two were tried. "
            f"{failed.error}",
            fix=Fix("If the script should take that value, mend the cause and search again."),
        )
    elif fit.largest is None and fit.limited_by == "memory":
        yield Finding(
            code=Code.FIT_NONE,
            severity="error",
            message=f"The job does not fit even with {fit.option} at 1.",
        )
