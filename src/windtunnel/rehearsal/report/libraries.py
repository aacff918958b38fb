"""What the user must know of the libraries and kernels that were rehearsed otherwise than they really run."""

from collections.abc import Iterator

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import Memory
from windtunnel.core.trace.notes import MissingPatch, PagedState, Simplification, SimplificationKind, UnseenKernel
from windtunnel.core.trace.shared import users_line
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt

_MAX_NAMED = 4
_UNSEEN_KERNELS = {
    "triton": (
        Code.TRITON_KERNEL,
        "Triton kernels were not run: {}. Memory is unaffected, since torch allocates for them. Time and "
        "cost count only the moving of their tensors, so are too low if they multiply matrices.",
    ),
    "extension": (
        Code.EXTENSION_KERNEL,
        "Compiled extensions were given GPU tensors: {}. Memory counts what they allocate through "
        "torch, and nothing else. Time and cost leave out their own kernels, so are too low.",
    ),
}
_ASSUMPTIONS: dict[SimplificationKind, str] = {
    "weights-not-downloaded": "Of the checkpoint on the Hub, only the header with its shapes was downloaded.",
    "weights-not-read": "A checkpoint's large weights were not read. Any result computed from them is made up.",
    "int8-no-outliers": "No activation is an outlier for LLM.int8(). Real ones add a narrow fp16 product to a layer.",
}


def library_findings(attempt: Attempt, memory: Memory) -> Iterator[Finding]:
    for kind, (code, wording) in _UNSEEN_KERNELS.items():
        if kernels := [kernel for kernel in attempt.all(UnseenKernel) if kernel.kind == kind]:
            yield _unseen_kernels(code, wording, kernels)
    if paged := attempt.all(PagedState):
        yield _paged_state(sum(state.size_bytes for state in paged), memory)
    if assumed := [note for note in attempt.all(Simplification) if note.kind == "flash-attn-assumed"]:
        file, line = users_line(assumed[0].stack)
        yield Finding(
            code=Code.FLASH_ATTN_ASSUMED,
            severity="warning",
            message="The script needs flash-attn, which is not installed here. It was rehearsed as if it were.",
            fix=Fix("Install flash-attn on the machine that you rent."),
            file=file,
            line=line,
        )


def library_assumptions(attempt: Attempt) -> Iterator[str]:
    yield from (_ASSUMPTIONS[note.kind] for note in attempt.all(Simplification) if note.kind in _ASSUMPTIONS)
    # An older torch lacks some of what is patched, and each release that is supported has been tested so.
    if missing := [
        note.target for note in attempt.all(MissingPatch) if not note.target.startswith(("torch.", "aten::"))
    ]:
        yield f"These versions lack {_some_of(missing)}, which Windtunnel adapts. That is taken to change no figure."


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _unseen_kernels(code: str, wording: str, notes: list[UnseenKernel]) -> Finding:
    names = _some_of([note.name for note in notes])
    message = f"{wording.format(names)} Their Tensor Core use and determinism are unknown."
    file, line = users_line(notes[0].stack)
    return Finding(code=code, severity="warning", message=message, file=file, line=line)


def _paged_state(size_bytes: int, memory: Memory) -> Finding:
    has_room = memory.peak_process_bytes + size_bytes <= memory.capacity_bytes
    return Finding(
        code=Code.PAGED_OPTIMIZER,
        severity="info" if has_room else "warning",
        message=f"The peak leaves out {format_bytes(size_bytes)} of paged optimizer state, as torch's own count does. "
        + (
            "The card has room for it, so nvidia-smi will show that much more."
            if has_room
            else "The card has no room for it, so it moves to the host and back in each step. The time leaves that out."
        ),
    )
