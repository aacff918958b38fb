"""What was taken for granted and could move a figure."""

from collections.abc import Iterator

from windtunnel.analysis.memory import CONTEXT_BYTES
from windtunnel.core.hardware.gpu import CalibratedGpu
from windtunnel.core.trace.entries import AllocatorSettings, Fact, Guess, Launch
from windtunnel.core.trace.notes import Simplification, SimplificationKind
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt, Setup
from windtunnel.rehearsal.report.compiled import compile_assumptions

_SIMPLIFICATIONS: dict[SimplificationKind, str] = {
    "host-weights-skipped": "Large weights were not initialised on the host. Any result computed there is made up.",
    "padding-kept": "TransformerEncoder kept its padding, which its fast path would drop: it needs no more.",
    "hub-kernels-off": "transformers used its own layers, and none of the Hub's compiled kernels.",
}


def list_assumptions(attempt: Attempt, setup: Setup) -> Iterator[str]:
    gpu, backends = setup.gpu, {each.kernel.backend for each in attempt.all(Launch)}
    yield f"The CUDA context takes {format_bytes(CONTEXT_BYTES)}, and nothing else uses the card."
    if not gpu.capacity_is_measured:
        yield f"The card's capacity is {gpu.capacity_basis}."
    if isinstance(gpu, CalibratedGpu):
        yield f"Times are scaled by {gpu.time_scale:.2f}, as for the job that was measured."
    if backends - {None}:
        facts = {fact.name: fact.value for fact in attempt.all(Fact)}
        cudnn = ".".join(map(str, facts["cudnn_version"][:2]))
        yield f"Kernels are chosen as by this torch with CUDA {facts['cuda_version']} and cuDNN {cudnn}."
    if any(each.kernel.name.startswith(("convolution", "_cudnn_rnn")) for each in attempt.all(Launch)):
        yield "cuDNN's workspaces are estimates, since it picks its algorithms on the card."
    if texts := [each.text for each in attempt.all(AllocatorSettings) if each.text]:
        yield f"The allocator is set to {texts[-1]}."
    if attempt.all(Guess):
        yield "Values read from the GPU, such as the loss, are made up as a healthy run would give them."
    yield from compile_assumptions(attempt)
    yield from (_SIMPLIFICATIONS[note.kind] for note in attempt.all(Simplification) if note.kind in _SIMPLIFICATIONS)
