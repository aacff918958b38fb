"""The entries of a trace that hold what the child learned about the job, beyond its kernels and memory.

Each ends with the stack at which it was learned. None holds a sentence that code would have to read.
"""

from typing import Literal, NamedTuple

from .shared import Frame

StopReason = Literal["steady", "growth", "budget"]
Data = Literal["training", "evaluation"]
LaterPart = Literal["evaluation", "saving"]
LoopKind = Literal["evaluation", "generation"]
StageKind = Literal["unfreezing", "training", "another-model", "kept-tensor"]
StopCause = Literal["seconds", "kernels", "program", "abrupt", "failed"]
DeterminismMode = Literal["strict", "warn-only", "cudnn"]
GeneratorName = Literal["torch", "device", "random", "numpy.random", "default_rng"]
SimplificationKind = Literal[
    "host-weights-skipped", "padding-kept", "hub-kernels-off", "weights-not-downloaded", "weights-not-read",
    "int8-no-outliers", "flash-attn-assumed", "host-optimizer-skipped", "message-not-received",
]  # fmt: skip
CompileOutcome = Literal[
    "compiled", "padded", "not-tuned", "no-cuda-graphs", "extra-break", "old-card", "refused", "part-eager", "eager",
]  # fmt: skip
SKIPPING_SECONDS = 120
"""How long the script may run on once its steps are over."""

# What was rehearsed otherwise than it would really run.


class Simplification(NamedTuple):
    """A shortcut that the rehearsal took."""

    kind: SimplificationKind
    stack: Frame | None = None


class UnseenKernel(NamedTuple):
    """A kernel whose work is unknown. An opaque one is an operator that a library has registered."""

    kind: Literal["opaque", "triton", "extension"]
    name: str
    stack: Frame | None = None


class MissingPatch(NamedTuple):
    """The installed version of a library lacks something that the child would have patched."""

    target: str
    stack: Frame | None = None


class PagedState(NamedTuple):
    """A buffer of a paged optimizer, which lies outside the allocator."""

    size_bytes: int
    stack: Frame | None = None


class Compilation(NamedTuple):
    """What became of code under `torch.compile`. `part-eager` and `refused` are of one function, `eager` of all."""

    outcome: CompileOutcome
    function: str = ""
    error: str = ""
    stack: Frame | None = None


class ChangeApplied(NamedTuple):
    """A change of `--try` found something to act on."""

    change: str
    description: str
    """Only shown. It completes "The rehearsal ran with"."""
    stack: Frame | None = None


# What a real run meets later than the steps that were seen.


class NotReached(NamedTuple):
    """Something that the script prepared for, and had not used when it stopped."""

    what: Literal["training", "optimizer", "module"]
    class_name: str = ""
    stack: Frame | None = None


class SkippingAhead(NamedTuple):
    """The steps are over. What follows counts for memory, and has no step marks."""

    reason: StopReason
    stack: Frame | None = None


class SkippingStopped(NamedTuple):
    """Why the script did not get further after `SkippingAhead`."""

    cause: StopCause
    error: str = ""
    stack: Frame | None = None


class Expected(NamedTuple):
    """A part of the job that the source or a library's settings ask for."""

    part: LaterPart
    stack: Frame | None = None


class Evaluated(NamedTuple):
    """A model ran in evaluation mode."""

    is_after_an_update: bool
    stack: Frame | None = None


class LengthsVary(NamedTuple):
    """A loader's batches differ in shape."""

    data: Data
    stack: Frame | None = None


class LongestBatch(NamedTuple):
    """The longest batch of the samples that were measured was rehearsed. A whole epoch counts as 1 of 1."""

    data: Data
    samples_measured: int
    samples: int
    stack: Frame | None = None


class Projected(NamedTuple):
    """A loop was cut short, and what its remaining turns would have piled up was allocated in their place."""

    loop: LoopKind
    turns_left: int
    size_bytes: int
    stack: Frame | None = None


class LaterStage(NamedTuple):
    """What the script's source will do after the steps that were seen."""

    kind: StageKind
    stack: Frame | None = None


class KernelLimit(NamedTuple):
    """The steps that were asked for were cut short at this many kernels."""

    kernels: int
    stack: Frame | None = None


# How the script uses torch, which advice needs and no kernel shows.


class Usage(NamedTuple):
    """The script used a switch or a feature."""

    feature: Literal["sdp-kernel", "cudnn-benchmark", "hash-seed", "sparse-gradients"]
    stack: Frame | None = None


class GraphBuilt(NamedTuple):
    """A model's call returned tensors that can be differentiated."""

    is_in_training_mode: bool
    stack: Frame | None = None


class RepeatedBlock(NamedTuple):
    """One of a model's like blocks, around which a checkpoint could go."""

    class_name: str
    module: str
    stack: Frame | None = None


class OwnCheckpointing(NamedTuple):
    """A transformers model that checkpoints itself once this method is called."""

    method: str
    stack: Frame | None = None


class OwnSdpa(NamedTuple):
    """A transformers model, defined in this Python module, that can be told to use SDPA."""

    python_module: str
    stack: Frame | None = None


class OptimizerMade(NamedTuple):
    """One of torch's optimizers that has a fused kernel was made."""

    class_name: str
    is_fusable: bool
    """Whether it could use that kernel, and does not."""
    stack: Frame | None = None


class LoaderStarted(NamedTuple):
    """A pass over a DataLoader began. The stack is where the loader was made."""

    workers: int
    batch_size: int | None
    is_iterable: bool
    stack: Frame | None = None


class TrainerStarted(NamedTuple):
    """A library runs the training loop. The stack is where its settings were made."""

    library: Literal["transformers", "lightning"]
    settings: str
    """The class that takes the settings."""
    accumulation: int | None
    """Batches to a step. None where the library cannot be told to accumulate."""
    batch_size: int | None = None
    stack: Frame | None = None


class SharedGenerator(NamedTuple):
    """A data set draws from a generator of its own, of which each worker gets a copy."""

    attribute: str
    stack: Frame | None = None


class Unseeded(NamedTuple):
    """A random generator that the script has not seeded."""

    generator: GeneratorName
    stack: Frame | None = None


class Determinism(NamedTuple):
    """How far the script asks for determinism."""

    mode: DeterminismMode
    stack: Frame | None = None


Note = (
    Simplification | UnseenKernel | MissingPatch | PagedState | Compilation | ChangeApplied
    | NotReached | SkippingAhead | SkippingStopped | Expected | Evaluated | LengthsVary | LongestBatch | Projected
    | LaterStage | KernelLimit
    | Usage | GraphBuilt | RepeatedBlock | OwnCheckpointing | OwnSdpa | OptimizerMade | LoaderStarted | TrainerStarted
    | SharedGenerator | Unseeded | Determinism
)  # fmt: skip
