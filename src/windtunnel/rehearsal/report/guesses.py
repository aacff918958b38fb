"""The guesses that set a shape or may have steered a branch."""

import re
from functools import cache

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Severity
from windtunnel.core.trace.entries import Guess
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.value_use import Source

_MESSAGES = {
    "shape": "A shape depends on values that a rehearsal does not compute. It was taken as large as it can be: {}.",
    "routing": "A shape depends on the model's own choices, as a router's do. They were taken to be balanced: {}.",
    "size": "A value read from the GPU may set a shape or a count. It was guessed as {}.",
    "branch": "A value read from the GPU may steer a branch. It was guessed as {}, as in a healthy run.",
    "health-check": "The script checks for NaN or infinity here, and was told that there is none.",
}
_CODES = {"shape": Code.GUESSED_SHAPE, "routing": Code.GUESSED_ROUTING, "size": Code.GUESSED_SHAPE}
_SAVES = re.compile(r"_?save|.*state_dict")


def notable_guesses(attempt: Attempt) -> list[Finding]:
    """One for each line and use, in the order that they were first met."""
    source_of = cache(Source)
    findings: dict[tuple[object, ...], Finding] = {}
    for guess in {(each.context.stack, each.kind): each for each in reversed(attempt.all(Guess))}.values():
        frames = list(guess.context.stack.outwards()) if guess.context.stack else []
        if guess.kind in ("float", "int") and any(not each.is_users and _SAVES.match(each.function) for each in frames):
            continue  # Weights on their way to a file steer nothing.
        uses = (
            source_of(frame.file, None if frame.is_users else frame.line).use_at(frame.line, guess.kind == "int")
            for frame in frames
        )
        use = _known_use(guess) or next((each for each in uses if each != "returned"), None)
        if use and frames:
            use = "size" if use == "shape" and guess.kind != "shape" else use
            line = frames[0].users()
            findings[use, line.file, line.line] = Finding(
                code=_CODES.get(use, Code.GUESSED_BRANCH),
                severity=_severity(guess, use),
                message=_MESSAGES[use].format(guess.value),
                file=line.file,
                line=line.line,
            )
    return list(reversed(findings.values()))


def _known_use(guess: Guess) -> str | None:
    if guess.is_health_check:
        return "health-check"
    return {"shape": "shape", "routing": "routing", "bool": "branch"}.get(guess.kind)


def _severity(guess: Guess, use: str) -> Severity:
    """A branch inside the model can change its memory. One in the training loop most often saves or logs."""
    return "warning" if use in ("shape", "size") or (use == "branch" and guess.context.module) else "info"
