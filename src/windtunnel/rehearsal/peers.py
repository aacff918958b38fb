"""Rehearses the ranks that a rank waits for, such as the pipeline stages before it, until it has all their messages."""

from dataclasses import replace

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.trace.entries import Message
from windtunnel.rehearsal.attempt import Attempt, Output, Setup, attempt
from windtunnel.rehearsal.failures import find_failure

MOST_ATTEMPTS = 130
"""Enough for the last of 64 pipeline stages."""


def attempt_with_peers(setup: Setup, output: Output, errors_to_raise: int | None = None) -> Attempt:
    """As `attempt`, which is all that it does for a rank that waits for nobody."""
    messages: dict[str, str] = {}
    silent: set[int] = set()
    waiting: list[tuple[int, str | None]] = [(setup.world.rank, None)]
    for _ in range(MOST_ATTEMPTS):
        rank, wanted = waiting[-1]
        world = replace(setup.world, rank=rank, messages=dict(messages), silent=tuple(silent), last_message=wanted)
        current, is_asked_for = replace(setup, world=world), len(waiting) == 1
        # A peer is let past the card's size: whether it fits is another question.
        seen = attempt(current, output, errors_to_raise) if is_asked_for else attempt(current, "none", 0)
        messages |= {each.key: each.content for each in seen.all(Message) if each.content is not None}
        missing = next((each for each in seen.all(Message) if each.content is None), None)
        if is_asked_for and not missing:
            return seen
        if missing and wanted not in messages:
            if any(missing.sender == each for each, _ in waiting):
                raise NoVerdictError(
                    f"Ranks {rank} and {missing.sender} each wait for the other, so the job would hang."
                )
            waiting.append((missing.sender, missing.key))
            continue
        if wanted not in messages:
            _raise_if_failed(seen, current, setup.world.rank)
            silent.add(rank)
        elif not missing and seen.end and seen.end.reason != "unrehearsable":
            silent.add(rank)
        waiting.pop()
    raise NoVerdictError(
        f"Cannot rehearse this: rank {setup.world.rank} still waits for others after {MOST_ATTEMPTS} rehearsals. "
        "Ask for fewer --steps, or another --rank."
    )


def _raise_if_failed(seen: Attempt, peer: Setup, rank: int) -> None:
    failure = find_failure(seen, peer)
    if isinstance(failure, NoVerdictError):
        message = f"Rank {rank} waits for a message from rank {peer.world.rank}, which did not get that far. {failure}"
        raise NoVerdictError(message, file=failure.file, line=failure.line)
    if failure:
        raise failure
