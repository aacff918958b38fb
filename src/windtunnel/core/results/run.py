"""The result of a rehearsal."""

from typing import Literal

import msgspec

from windtunnel.core.results.advice import AttentionCall, TensorCores, Tried
from windtunnel.core.results.common import Report, Status
from windtunnel.core.results.compare import Candidate, comparison_status
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.fit import Fit
from windtunnel.core.results.guard import GuardReport
from windtunnel.core.results.host import Host
from windtunnel.core.results.time import Time
from windtunnel.core.results.world import Ranks

StoppedBy = Literal["steady", "steps", "script-ended", "growth", "budget", "failure"]


class Moment(msgspec.Struct, frozen=True, kw_only=True):
    """A point in the run, and the user's line that is responsible for it."""

    step: int
    phase: str
    """`forward`, `backward`, `recompute` or `optimizer`. Set-up counts as the first step's forward."""
    file: str | None
    line: int | None


class Categories(msgspec.Struct, frozen=True, kw_only=True):
    """What holds the memory at the allocated peak. With the cache they add up to the reserved peak."""

    parameters_bytes: int = 0
    """The modules' parameters and buffers."""
    gradients_bytes: int = 0
    optimizer_state_bytes: int = 0
    activations_bytes: int = 0
    """What forward keeps for backward, or what the modules make where there is no backward."""
    temporaries_bytes: int = 0
    other_bytes: int = 0
    """Tensors that the script keeps from step to step, such as a data set, and cuBLAS's workspaces."""
    cache_bytes: int = 0
    """Reserved by the allocator and not in use."""


class ModuleShare(msgspec.Struct, frozen=True, kw_only=True):
    module: str
    """Its path, with `*` for an index, so that repeated layers count together. Empty outside any module."""
    size_bytes: int


class LineShare(msgspec.Struct, frozen=True, kw_only=True):
    file: str | None
    line: int | None
    size_bytes: int


class Growth(msgspec.Struct, frozen=True, kw_only=True):
    bytes_per_step: int
    overflow_step: int
    """The step at which the card is full, or would be at this rate."""
    file: str | None
    line: int | None
    """Where most of the memory that piles up is allocated."""


class Memory(msgspec.Struct, frozen=True, kw_only=True):
    """Per GPU. Peaks cover all from the start of the script."""

    fits: bool | None
    """None where the steps that were seen fit, and something unseen could reverse that."""
    peak_allocated_bytes: int
    """As `torch.cuda.max_memory_allocated()` would give it."""
    peak_reserved_bytes: int
    """As `torch.cuda.max_memory_reserved()` would give it."""
    peak_process_bytes: int
    """As `nvidia-smi` would show it: reserved memory, the CUDA context and NCCL's buffers."""
    capacity_bytes: int
    needed_bytes: int
    """About the smallest capacity that would do. The allocator gives its cache back before it fails."""
    nccl_bytes: int = 0
    """An allowance for NCCL's buffers, which lie outside the allocator."""
    is_narrow: bool
    """Whether the need is so near the capacity that our error could reverse the verdict."""
    peak: Moment
    first_failure: Moment | None
    by_category: Categories
    by_module: list[ModuleShare]
    by_line: list[LineShare]
    growth: Growth | None


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """The fullest moment in one stretch of a step."""

    phase: str
    by_category: Categories


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    """What ran the script."""

    python: str
    python_version: str
    torch_version: str | None


class RunReport(Report, frozen=True, kw_only=True):
    gpu: str
    gpu_name: str
    gpu_count: int
    ranks: Ranks | None = None
    """None on one GPU."""
    steps_observed: int
    step_kind: Literal["optimizer", "backward", "forward"] | None
    stopped_by: StoppedBy
    memory: Memory
    time: Time
    cost: Cost
    assumptions: list[str]
    environment: Environment
    guard: GuardReport
    tensor_cores: TensorCores | None = None
    attention: list[AttentionCall] = msgspec.field(default_factory=list)
    tried: list[Tried] = msgspec.field(default_factory=list)
    failed_on: list[str] = msgspec.field(default_factory=list)
    """The codes of the findings that reach `--fail-on`."""
    ignored: list[str] = msgspec.field(default_factory=list)
    """The codes of the findings that `--ignore` left out."""
    host: Host | None = None
    largest_fit: int | None = None
    fit: Fit | None = None
    """With `--fit`. All else then describes the job at `fit.reported_value`."""
    compare: list[Candidate] = msgspec.field(default_factory=list)
    """With `--compare` or `--global-batch`, best first."""
    cheapest: str | None = None
    """Among those that fit and meet the limits."""

    profile: list[Sample] = msgspec.field(default_factory=list, name="_profile")
    """Memory through the step of the peak, for drawing. It is not in the JSON."""

    @property
    def status(self) -> Status:
        if self.failed_on and self.memory.fits is not None:
            return Status.BAD
        if self.compare:
            return comparison_status(self.compare)
        if self.memory.fits and not self.cost.meets_limits:
            return Status.NO_VERDICT if self.cost.meets_limits is None else Status.BAD
        if self.fit:
            return self.fit.status
        return {True: Status.GOOD, False: Status.BAD, None: Status.NO_VERDICT}[self.memory.fits]
