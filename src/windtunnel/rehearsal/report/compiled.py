"""What the user must know of how `torch.compile` was rehearsed."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.notes import Compilation, CompileOutcome
from windtunnel.core.trace.shared import users_line
from windtunnel.rehearsal.attempt import Attempt

_COMPILER_FILE = re.compile(r"torch[/\\](_dynamo[/\\](eval_frame|backends)|_functorch[/\\]_aot_autograd|_inductor)")
_WHEN_COMPILED = "Compiled code is most often faster and smaller."
_FINDINGS: dict[CompileOutcome, Finding] = {
    "eager": Finding(
        code=Code.COMPILE_EAGER,
        severity="warning",
        message=f"torch.compile could not be rehearsed ({{}}), so the figures are eager ones. {_WHEN_COMPILED}",
        fix=Fix("If that error stems from the script, a real run meets it too."),
    ),
    "part-eager": Finding(
        code=Code.COMPILE_EAGER,
        severity="warning",
        message=f"torch.compile could not be rehearsed for {{}}, so its figures are eager ones. {_WHEN_COMPILED}",
    ),
    "refused": Finding(
        code=Code.COMPILE_REFUSED,
        severity="warning",
        message="Dynamo refused to trace {}, so its figures are eager ones. A real run is likely to stop here.",
        fix=Fix("Drop fullgraph=True, or remove what breaks the graph: TORCH_LOGS=graph_breaks names it."),
    ),
    "old-card": Finding(
        code=Code.COMPILE_OLD_CARD,
        severity="error",
        message="torch.compile would fail here: Triton needs compute capability 7.0. The figures are eager ones.",
        fix=Fix("Switch compilation off, or take a newer card."),
    ),
    "no-cuda-graphs": Finding(
        code=Code.COMPILE_NO_CUDA_GRAPHS,
        severity="warning",
        message="Compiled code was rehearsed without its CUDA graphs. They save the time of launches, "
        "and hold their memory in a pool of their own, so a real run can need more.",
    ),
    "extra-break": Finding(
        code=Code.COMPILE_EXTRA_BREAK,
        severity="info",
        message="The rehearsal broke a compiled graph at {}, where a real run may not, and so fuse more.",
    ),
}
_ASSUMPTIONS: dict[CompileOutcome, str] = {
    "compiled": "Compiled code is fused and planned by this torch's Inductor. The time to compile is not counted.",
    "not-tuned": "Compiled code was not autotuned: products use cuBLAS, where tuning may find a faster kernel.",
    "padded": "Inductor pads large products with unaligned sizes. On the card it decides by timing both forms.",
}


def compile_failure(attempt: Attempt) -> str | None:
    """Why the script stopped inside compiled code, if it did. Only an eager run can tell whether the fault is ours."""
    end = attempt.end
    if not end or not end.stack or end.reason not in ("failed", "unrehearsable", "our-fault"):
        return None
    if not any(_COMPILER_FILE.search(frame.file) for frame in end.stack.outwards()):
        return None
    return end.message.partition("\n")[0].removesuffix(".")


def compile_findings(attempt: Attempt) -> Iterator[Finding]:
    """One of each kind: the same fault often meets many functions."""
    notes = attempt.all(Compilation)
    for outcome, finding in _FINDINGS.items():
        if found := [note for note in notes if note.outcome == outcome]:
            function, error = found[0].function, found[0].error
            detail = f"{function}(): {error}" if function and error else function or error
            detail += f" (and {len(found) - 1} more)" if len(found) > 1 else ""
            file, line = users_line(found[0].stack)
            yield replace(finding, message=finding.message.format(detail), file=file, line=line)


def compile_assumptions(attempt: Attempt) -> Iterator[str]:
    return (_ASSUMPTIONS[note.outcome] for note in attempt.all(Compilation) if note.outcome in _ASSUMPTIONS)
