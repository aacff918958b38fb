"""Which of the things that a real run meets later the peak covers, and how to reach the others."""

from collections.abc import Iterator

from msgspec import structs

from windtunnel.core.results.common import Finding, Severity
from windtunnel.core.results.run import Memory
from windtunnel.core.trace import later
from windtunnel.core.trace.entries import Note
from windtunnel.core.trace.host import Saved
from windtunnel.core.trace.shared import Frame, users_line
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.length import micro_batches_per_step

_LEAST_REPORTED_BYTES = 16 << 20


def weigh_projections(attempt: Attempt, memory: Memory) -> Memory:
    """A generated text has an end, so its cache is no leak. What evaluation gathers is most often joined."""
    if _projected(attempt, "generation") and attempt.steps.kind == "forward":
        memory = structs.replace(memory, growth=None)
    gathered = _projected(attempt, "evaluation")
    if memory.fits and gathered and memory.needed_bytes + gathered[1] > memory.capacity_bytes:
        return structs.replace(memory, fits=None)
    return memory


def describe_coverage(attempt: Attempt) -> Iterator[str]:
    """For the list of assumptions."""
    evaluated, expected, varied = (
        {note.detail for note in _notes(attempt, code)}
        for code in (later.EVALUATED, later.EXPECTED, later.LENGTHS_VARY)
    )
    micro_batches, is_saved = round(micro_batches_per_step(attempt)), bool(attempt.all(Saved))
    covered = {
        f"{micro_batches} backward passes a step": micro_batches > 1,
        "the longest batch": "training" in varied and _is_longest_reached(attempt, "training"),
        "evaluation": "after" in evaluated,
        "evaluation before the optimizer has any state": evaluated == {"before"},
        "saving": is_saved,
    }
    if names := [name for name, is_covered in covered.items() if is_covered]:
        yield f"The peak covers {', '.join(names[:-1])}{' and ' * (len(names) > 1)}{names[-1]}."
    if not _has_ended(attempt):
        unsaved = " Saving, which seldom takes GPU memory, was not reached." * ("saving" in expected and not is_saved)
        yield f"Later steps are like those seen.{unsaved} --steps all runs the script to its end."


def coverage_findings(attempt: Attempt, memory: Memory) -> Iterator[Finding]:
    yield from _projections(attempt, memory)
    if _has_ended(attempt) or memory.fits is False:
        return
    yield from _unreached_evaluation(attempt)
    yield from _unreached_stages(attempt)
    for note in _notes(attempt, later.LENGTHS_VARY):
        if not _is_longest_reached(attempt, note.detail):
            measured, total = _longest(attempt, note.detail) or (0, 0)
            seen = f"the longest of {measured:,} of its {total:,} samples" if measured else "only its first batches"
            message = f"Lengths vary in the {note.detail} data, and the peak covers {seen}. A longer batch needs more."
            fix = "Rehearse once with every sample padded to the greatest length, or with --steps all."
            yield _finding("longest-batch-not-reached", "warning", message, fix, None)
    for note in _notes(attempt, later.STOPPED)[:1]:
        message = f"An epoch was cut short to reach what follows it. The script then stopped, as {note.detail}"
        fix = "If the short epoch is not the cause, a real run stops here too. --steps all tells."
        is_failure = note.detail.startswith("it failed")
        severity: Severity = "warning" if is_failure else "info"
        yield _finding("stopped-after-epoch", severity, f"{message.rstrip('.')}.", fix * is_failure or None, note.stack)


def _unreached_evaluation(attempt: Attempt) -> Iterator[Finding]:
    if not _notes(attempt, later.EVALUATED):
        for note in _notes(attempt, later.EXPECTED):
            if note.detail == "evaluation":
                message = "The script seems to evaluate here. That was not reached, so the peak leaves it out."
                fix = "Set the script to evaluate every 2 steps or every epoch, or run with --steps all."
                yield _finding("evaluation-not-reached", "warning", message, fix, note.stack)


def _unreached_stages(attempt: Attempt) -> Iterator[Finding]:
    fix = "Rehearse the largest stage on its own, or shorten the script and run with --steps all."
    for note in _notes(attempt, later.STAGE):
        message = f"Later, the script seems to {note.detail} here. That may need more than these figures say."
        yield _finding("stage-not-reached", "warning", message, fix, note.stack)
    for note in _notes(attempt, later.LIMITED):
        message = f"A rehearsal holds at most {note.detail} kernels, so the rest of the script was not reached."
        yield _finding("stage-not-reached", "warning", message, "Shorten the script's epochs.", note.stack)


def _projections(attempt: Attempt, memory: Memory) -> Iterator[Finding]:
    if generated := _projected(attempt, "generation"):
        tokens, size_bytes, stack = generated
        message = (
            f"generate() was cut short, with {tokens:,} tokens to go. The peak counts {format_bytes(size_bytes)} "
            "for their cache, as if no text ended early."
        )
        yield _finding("generation-projected", "info", message, "--steps all generates every token.", stack)
    if (gathered := _projected(attempt, "evaluation")) and gathered[1] >= _LEAST_REPORTED_BYTES:
        batches, size_bytes, stack = gathered
        message = (
            f"Evaluation keeps its results on the GPU. The peak counts {format_bytes(size_bytes)} for the {batches:,} "
            "batches that were skipped. Joining them into one tensor takes as much again"
            + ("." if memory.fits else ", for which the card has no room.")
        )
        fix = "Move them to the host. In Trainer, set eval_accumulation_steps or preprocess_logits_for_metrics."
        yield _finding("evaluation-accumulates", "warning", message, fix, stack)


def _finding(code: str, severity: Severity, message: str, fix: str | None, stack: Frame | None) -> Finding:
    file, line = users_line(stack)
    return Finding(code=code, severity=severity, message=message, fix=fix, file=file, line=line)


def _notes(attempt: Attempt, code: str) -> list[Note]:
    return [note for note in attempt.all(Note) if note.code == code]


def _figures(attempt: Attempt, code: str, kind: str) -> list[tuple[int, int, Frame | None]]:
    rows = [(note.detail.split(), note.stack) for note in _notes(attempt, code)]
    return [(int(words[1]), int(words[2]), stack) for words, stack in rows if words[0] == kind]


def _projected(attempt: Attempt, kind: str) -> tuple[int, int, Frame | None] | None:
    """The turns left out and their bytes, of the loop that piles up the most."""
    return max(_figures(attempt, later.PROJECTED, kind), key=lambda figures: figures[1], default=None)


def _longest(attempt: Attempt, kind: str) -> tuple[int, int] | None:
    return next((figures[:2] for figures in reversed(_figures(attempt, later.LONGEST_BATCH, kind))), None)


def _is_longest_reached(attempt: Attempt, kind: str) -> bool:
    measured, total = _longest(attempt, kind) or (0, 1)
    return measured == total


def _has_ended(attempt: Attempt) -> bool:
    return attempt.end is not None and attempt.end.reason == "script-ended"
