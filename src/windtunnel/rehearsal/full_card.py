"""Which out-of-memory errors the script recovered from, and which one it did not."""

from windtunnel.core.trace.entries import Alloc
from windtunnel.core.trace.notes import NotReached
from windtunnel.rehearsal.attempt import Attempt


def positions_with(attempt: Attempt, outcome: str) -> list[int]:
    """Of the allocations that the script itself would hear of."""
    return [
        position
        for position, entry in enumerate(attempt.trace)
        if type(entry) is Alloc and entry.outcome == outcome and entry.use != "optional-scratch"
    ]


def count_recovered(attempt: Attempt) -> int:
    """An error is behind the script once it finishes a step, or once it goes on with other work and ends well."""
    errors, steps = positions_with(attempt, "refused"), attempt.steps
    before_last_step = sum(position < steps.ends[-1] for position in errors) if steps.ends else 0
    if before_last_step == len(errors) or (attempt.end and attempt.end.reason == "out-of-memory"):
        return before_last_step
    last = attempt.trace[errors[-1]]
    is_in_training = isinstance(last, Alloc) and (last.context.grad_enabled or last.context.phase != "forward")
    if is_in_training and steps.kind in ("optimizer", "backward"):
        return before_last_step
    meant_to_step = steps.kind is not None or any(note.what == "optimizer" for note in attempt.all(NotReached))
    went_on = any(type(entry) is Alloc for entry in attempt.trace[errors[-1] + 1 :])
    return len(errors) if went_on and (steps.ends or not meant_to_step) else before_last_step
