"""The answer to `--against` and `--versus`."""

from dataclasses import dataclass

from windtunnel.core.results.common import Finding
from windtunnel.core.results.repro import Cause, Comparison
from windtunnel.diagnose.repro.causes import Explanation
from windtunnel.diagnose.repro.compare.expectation import default_tolerance, setup_differences
from windtunnel.diagnose.repro.compare.sides import Sides
from windtunnel.diagnose.repro.compare.verdict import Event, locate, walk

# By the start of a state's name.
_RESUME_FIXES = {
    "initial weights": "model.load_state_dict(checkpoint['model'])  # saved at full precision",
    "initial optimizer": "optimizer.load_state_dict(checkpoint['optimizer'])",
    "hyperparameter": "scheduler.load_state_dict(checkpoint['scheduler'])",
    "batch": "# restore the position in the data, and the generator that shuffles it",
    "random state": "torch.set_rng_state(checkpoint['rng'])  # and torch.cuda.set_rng_state_all",
}


@dataclass(frozen=True)
class Judgement:
    comparison: Comparison
    explanation: Explanation | None
    """None where the sides agree but for rounding."""
    findings: list[Finding]


def judge(sides: Sides, asked_tolerance: float | None) -> Judgement:
    tolerance = default_tolerance(sides.first, sides.second) if asked_tolerance is None else asked_tolerance
    found = walk(sides.first, sides.second, sides.offset, tolerance)
    event = None if found.results_agree else found.first_jump or found.first_excess
    comparison = Comparison(
        verdict=found.verdict,
        expected=sides.expectation[0],
        expected_because=sides.expectation[1],
        tolerance=tolerance,
        steps_compared=found.steps,
        resumed_after_step=sides.offset or None,
        largest_loss_gap=found.largest["loss"],
        largest_weight_gap=found.largest["weights"],
        first_step=event.step if event else None,
        first_state=event.state if event else None,
        detail=event.detail if event else None,
        setup_differences=setup_differences(sides.first, sides.second),
    )
    # A tolerance that the user set is a limit, however gradually it is passed.
    fails = found.verdict == "different" or asked_tolerance is not None
    explanation = _explain(sides, event, tolerance) if event and fails else None
    findings = []
    if found.results_agree and found.first_excess and found.first_jump:
        message = f"Loss and weights agree, yet not all else does. {_say(found.first_jump)}"
        findings.append(Finding(code="state-differs", severity="warning", message=message))
    if (lengths := (len(sides.first.steps), sides.offset + len(sides.second.steps)))[0] != lengths[1]:
        message = f"The first side ends at step {lengths[0]} and the second at step {lengths[1]}."
        findings.append(Finding(code="lengths-differ", severity="info", message=message))
    return Judgement(comparison, explanation, findings)


def _explain(sides: Sides, event: Event, tolerance: float) -> Explanation:
    divergence = locate(sides.first, sides.second, sides.offset, event, tolerance)
    fix = next((fix for state, fix in _RESUME_FIXES.items() if sides.offset and event.state.startswith(state)), None)
    cause = Cause(
        kind="unknown", file=divergence.file, line=divergence.line, confirmed=False, message=_say(event), fix=fix
    )
    return Explanation(cause, divergence)


def _say(event: Event) -> str:
    return f"The first state to differ is the {event.state}, at step {event.step} ({event.detail})."
