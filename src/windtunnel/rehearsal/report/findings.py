"""What the user must know of the verdict: where it fails, how near it is, and what could reverse it."""

from collections.abc import Iterator

from windtunnel.core.allocator import Settings
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import Memory
from windtunnel.core.trace.entries import Alloc, AllocatorSettings, MemoryFraction
from windtunnel.core.trace.notes import NotReached, UnseenKernel
from windtunnel.core.trace.shared import users_line
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt

_NOT_REACHED = {
    "training": (
        Code.TRAINING_NOT_REACHED,
        "The source speaks of training, but no optimizer was made. If it trains later, that needs more memory.",
        "Run with --steps all, or shorten the evaluation that comes first.",
    ),
    "module": (
        Code.MODULE_NOT_REACHED,
        "A module ({}) has weights on the GPU and was never called. If it runs later, that may need more memory.",
        "Run with --steps all, or shorten what comes first.",
    ),
    "optimizer": (
        Code.OPTIMIZER_NOT_REACHED,
        "An optimizer ({}) was made and never stepped, so its state is not counted.",
        "If it steps later, run with --steps all, or shorten what comes first.",
    ),
}


def memory_findings(attempt: Attempt, memory: Memory, horizon_steps: int, *, is_complete: bool) -> Iterator[Finding]:
    if failure := memory.first_failure:
        total = format_bytes(memory.needed_bytes)
        yield Finding(
            code=Code.OUT_OF_MEMORY,
            severity="error",
            message=f"Memory runs out here, in step {failure.step} ({failure.phase}). "
            + (f"The job needs {total} in all." if is_complete else "The rehearsal did not reach its peak.")
            + _describe_cap(attempt),
            fix=_fix_for(memory),
            file=failure.file,
            line=failure.line,
        )
    if growth := memory.growth:
        has_ended = attempt.end is not None and attempt.end.reason == "script-ended" and memory.fits
        yield Finding(
            code=Code.MEMORY_GROWTH,
            severity="warning" if growth.overflow_step < horizon_steps else "info",
            message=f"Memory grows by {format_bytes(growth.bytes_per_step)} a step, most of it allocated here. "
            f"At that rate the card is full in step {growth.overflow_step:,}"
            + (", but the script ends before that." if has_ended else "."),
            fix=Fix("Keep numbers instead of tensors from step to step: loss.item(), or output.detach().cpu()."),
            file=growth.file,
            line=growth.line,
        )
    is_waiting = any(note.what in ("training", "optimizer") for note in attempt.all(NotReached))
    if memory.fits is None and attempt.end and attempt.end.reason == "budget" and not is_waiting:
        yield Finding(
            code=Code.MEMORY_UNSETTLED,
            severity="warning",
            message=f"Memory had not settled after {len(attempt.steps.ends)} steps, so later ones may need more.",
            fix=Fix("Run with --steps all, or start the script at its largest batch."),
            file=memory.peak.file,
            line=memory.peak.line,
        )
    if memory.is_narrow and is_complete:
        yield Finding(
            code=Code.NARROW_MARGIN,
            severity="warning",
            message="The margin is within our error: another driver, cuDNN algorithm or batch could reverse it.",
            fix=Fix("Leave a tenth of the card free, or try it on the card before you commit to a long run."),
        )


def recovery_findings(attempt: Attempt, positions: list[int]) -> Iterator[Finding]:
    if positions and isinstance(first := attempt.trace[positions[0]], Alloc):
        file, line = users_line(first.context.stack)
        times = "once" if len(positions) == 1 else f"{len(positions)} times"
        yield Finding(
            code=Code.OUT_OF_MEMORY_CAUGHT,
            severity="warning",
            message=f"The script ran out of memory {times}, first here, and caught the error. "
            "The verdict is on what it did next.",
            file=file,
            line=line,
        )


def note_findings(attempt: Attempt) -> Iterator[Finding]:
    for kernel in attempt.all(UnseenKernel):
        if kernel.kind == "opaque":
            file, line = users_line(kernel.stack)
            message = (
                f"{kernel.name} is a custom kernel. Its outputs are counted, but not its arithmetic or any memory "
                "that it takes inside."
            )
            yield Finding(code=Code.OPAQUE_KERNEL, severity="warning", message=message, file=file, line=line)
    for note in attempt.all(NotReached):
        code, message, fix = _NOT_REACHED[note.what]
        yield Finding(code=code, severity="warning", message=message.format(note.class_name), fix=Fix(fix))
    for settings in attempt.all(AllocatorSettings):
        if unmodelled := Settings.parse(settings.text).unmodelled:
            message = f"The allocator's model leaves out {', '.join(unmodelled)}, so reserved memory may differ."
            yield Finding(code=Code.ALLOCATOR_SETTING_IGNORED, severity="warning", message=message)


def _describe_cap(attempt: Attempt) -> str:
    fractions = [each.fraction for each in attempt.all(MemoryFraction) if each.fraction < 1]
    return f" The script allows itself only {fractions[-1]:.0%} of the card." if fractions else ""


def _fix_for(memory: Memory) -> Fix:
    parts = memory.by_category
    model_bytes = parts.parameters_bytes + parts.gradients_bytes + parts.optimizer_state_bytes
    if memory.growth:
        return Fix("Stop the growth.")
    if model_bytes > memory.capacity_bytes:
        return Fix(
            f"Weights, gradients and optimizer state alone take {format_bytes(model_bytes)}, so no batch size will do. "
            "Take a larger card, shard the model, or train fewer parameters."
        )
    return Fix("Find the largest batch with --fit, or a card that is large enough with --compare.")
