"""Which of the things that a real run meets later the peak covers, and how to reach the others."""

from collections.abc import Iterator

from msgspec import structs

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Severity
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import Memory
from windtunnel.core.trace.entries import Saved
from windtunnel.core.trace.notes import (
    SKIPPING_SECONDS,
    Data,
    Evaluated,
    Expected,
    KernelLimit,
    LaterStage,
    LengthsVary,
    LongestBatch,
    LoopKind,
    Projected,
    SkippingStopped,
    StageKind,
    StopCause,
)
from windtunnel.core.trace.shared import Frame, users_line
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.whole_run import micro_batches_per_step

_MIN_REPORTED_BYTES = 16 << 20
_STAGES: dict[StageKind, str] = {
    "unfreezing": "unfreeze weights",
    "training": "train again",
    "another-model": "make another model",
    "kept-tensor": "keep a tensor on the GPU now and then",
}
_STOP_CAUSES: dict[StopCause, str] = {
    "seconds": f"it took over {SKIPPING_SECONDS} s",
    "kernels": "it went on for too long",
    "program": "it was about to start another program",
    "abrupt": "it ended abruptly",
    "failed": "it failed with {}",
}


def weigh_projections(attempt: Attempt, memory: Memory) -> Memory:
    """A generated text has an end, so its cache is no leak. What evaluation gathers is most often joined."""
    if _projected(attempt, "generation") and attempt.steps.kind == "forward":
        memory = structs.replace(memory, growth=None)
    gathered = _projected(attempt, "evaluation")
    if memory.fits and gathered and memory.needed_bytes + gathered.size_bytes > memory.capacity_bytes:
        return structs.replace(memory, fits=None)
    return memory


def describe_coverage(attempt: Attempt) -> Iterator[str]:
    """What the peak covers, for the list of assumptions."""
    after_updates = {note.is_after_an_update for note in attempt.all(Evaluated)}
    expected, varied = {note.part for note in attempt.all(Expected)}, {note.data for note in attempt.all(LengthsVary)}
    micro_batches, is_saved = round(micro_batches_per_step(attempt)), bool(attempt.all(Saved))
    covered = {
        f"{micro_batches} backward passes a step": micro_batches > 1,
        "the longest batch": "training" in varied and _is_longest_reached(attempt, "training"),
        "evaluation": True in after_updates,
        "evaluation before the optimizer has any state": after_updates == {False},
        "saving": is_saved,
    }
    if names := [name for name, is_covered in covered.items() if is_covered]:
        yield f"The peak covers {', '.join(names[:-1])}{' and ' if len(names) > 1 else ''}{names[-1]}."
    if not _has_ended(attempt):
        unsaved = (
            " Saving, which seldom takes GPU memory, was not reached." if "saving" in expected and not is_saved else ""
        )
        yield f"Later steps are like those seen.{unsaved} --steps all runs the script to its end."


def coverage_findings(attempt: Attempt, memory: Memory) -> Iterator[Finding]:
    yield from _projections(attempt, memory)
    if _has_ended(attempt) or memory.fits is False:
        return
    yield from _unreached_evaluation(attempt)
    yield from _unreached_stages(attempt)
    for note in attempt.all(LengthsVary):
        if not _is_longest_reached(attempt, note.data):
            seen = "only its first batches"
            if (longest := _longest(attempt, note.data)) and longest.samples_measured:
                seen = f"the longest of {longest.samples_measured:,} of its {longest.samples:,} samples"
            message = f"Lengths vary in the {note.data} data, and the peak covers {seen}. A longer batch needs more."
            fix = "Rehearse once with every sample padded to the greatest length, or with --steps all."
            yield _finding(Code.LONGEST_BATCH_NOT_REACHED, "warning", message, fix, None)
    for stop in attempt.all(SkippingStopped)[:1]:
        why = _STOP_CAUSES[stop.cause].format(stop.error).rstrip(".")
        message = f"An epoch was cut short to reach what follows it. The script then stopped, as {why}."
        if stop.cause == "failed":
            fix = "If the short epoch is not the cause, a real run stops here too. --steps all tells."
            yield _finding(Code.STOPPED_AFTER_EPOCH, "warning", message, fix, stop.stack)
        else:
            yield _finding(Code.STOPPED_AFTER_EPOCH, "info", message, None, stop.stack)


def _unreached_evaluation(attempt: Attempt) -> Iterator[Finding]:
    for note in attempt.all(Expected):
        if note.part == "evaluation" and not attempt.all(Evaluated):
            message = "The script seems to evaluate here. That was not reached, so the peak leaves it out."
            fix = "Set the script to evaluate every 2 steps or every epoch, or run with --steps all."
            yield _finding(Code.EVALUATION_NOT_REACHED, "warning", message, fix, note.stack)


def _unreached_stages(attempt: Attempt) -> Iterator[Finding]:
    fix = "Rehearse the largest stage on its own, or shorten the script and run with --steps all."
    for stage in attempt.all(LaterStage):
        message = f"Later, the script seems to {_STAGES[stage.kind]} here. That may need more than these figures say."
        yield _finding(Code.STAGE_NOT_REACHED, "warning", message, fix, stage.stack)
    for limit in attempt.all(KernelLimit):
        message = f"A rehearsal holds at most {limit.kernels:,} kernels, so the rest of the script was not reached."
        yield _finding(Code.STAGE_NOT_REACHED, "warning", message, "Shorten the script's epochs.", limit.stack)


def _projections(attempt: Attempt, memory: Memory) -> Iterator[Finding]:
    if generated := _projected(attempt, "generation"):
        _, tokens, size_bytes, stack = generated
        message = (
            f"generate() was cut short, with {tokens:,} tokens to go. The peak counts {format_bytes(size_bytes)} "
            "for their cache, as if no text ended early."
        )
        yield _finding(Code.GENERATION_PROJECTED, "info", message, "--steps all generates every token.", stack)
    if (gathered := _projected(attempt, "evaluation")) and gathered.size_bytes >= _MIN_REPORTED_BYTES:
        _, batches, size_bytes, stack = gathered
        message = (
            f"Evaluation keeps its results on the GPU. The peak counts {format_bytes(size_bytes)} for the {batches:,} "
            "batches that were skipped. Joining them into one tensor takes as much again"
            + ("." if memory.fits else ", for which the card has no room.")
        )
        fix = "Move them to the host. In Trainer, set eval_accumulation_steps or preprocess_logits_for_metrics."
        yield _finding(Code.EVALUATION_ACCUMULATES, "warning", message, fix, stack)


def _finding(code: str, severity: Severity, message: str, fix: str | None, stack: Frame | None) -> Finding:
    file, line = users_line(stack)
    return Finding(code=code, severity=severity, message=message, fix=Fix(fix) if fix else None, file=file, line=line)


def _projected(attempt: Attempt, loop: LoopKind) -> Projected | None:
    """The loop of this kind that piles up the most."""
    loops = [note for note in attempt.all(Projected) if note.loop == loop]
    return max(loops, key=lambda note: note.size_bytes, default=None)


def _longest(attempt: Attempt, data: Data) -> LongestBatch | None:
    return next((note for note in reversed(attempt.all(LongestBatch)) if note.data == data), None)


def _is_longest_reached(attempt: Attempt, data: Data) -> bool:
    longest = _longest(attempt, data)
    return longest is not None and longest.samples_measured == longest.samples


def _has_ended(attempt: Attempt) -> bool:
    return attempt.end is not None and attempt.end.reason == "script-ended"
