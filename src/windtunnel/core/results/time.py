"""How long a rehearsed job takes."""

from typing import Literal

import msgspec

Bound = Literal["arithmetic", "memory", "host", "communication", "copies"]


class StepParts(msgspec.Struct, frozen=True, kw_only=True):
    """They add up to the step."""

    arithmetic_seconds: float
    """Kernels that are limited by their matrix products."""
    memory_seconds: float
    """All other kernels: they are limited by moving their tensors."""
    host_seconds: float
    """The card waits for Python to launch the next kernel."""
    communication_seconds: float
    """What collectives add. The part that is hidden behind kernels is not in it."""
    copies_seconds: float
    """What copies to and from the host add."""


class TimeShare(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    seconds: float
    """Of kernels, in one step."""
    calls: float


class Time(msgspec.Struct, frozen=True, kw_only=True):
    """Of a steady step on one GPU of the job. The script's own data loading is left out, and given apart."""

    step_seconds: float | None = None
    step_seconds_range: tuple[float, float] | None = None
    """Meant to hold the real time for nine jobs in ten."""
    total_seconds: float | None = None
    unknown_because: str | None = None
    basis: Literal["measurements", "specification"] | None = None
    """Whether kernels were measured on this card, in the precision that the job mostly uses."""
    bound: Bound | None = None
    """The largest of the parts."""
    parts: StepParts | None = None
    mfu: float | None = None
    """The model's FLOPs in a step, over what the card's data sheet allows in that time in `mfu_precision`."""
    mfu_precision: str | None = None
    flops_per_step: float | None = None
    """Of matrix products, without recomputation and without what a causal mask skips."""
    tokens_per_step: float | None = None
    samples_per_step: float | None = None
    tokens_per_second: float | None = None
    samples_per_second: float | None = None
    loader_wait_seconds: float | None = None
    """How long the script waited for its DataLoader in a step, on the machine of the rehearsal."""
    starved_step_seconds: float | None = None
    """The step with those waits, where they would make it notably longer."""
    links: list[str] = []
    """Those that the step's collectives cross."""
    unknown_kernels: list[str] = []
    """Operators that have no model. They count only for their bytes, so the step may be much longer."""
    by_family: list[TimeShare] = []
    by_module: list[TimeShare] = []
    """With `*` for an index, so that repeated layers count together."""
    by_phase: list[TimeShare] = []


class Span(msgspec.Struct, frozen=True, kw_only=True):
    """One thing that happens in a predicted step."""

    track: str
    """`host`, or `stream N`."""
    name: str
    category: str
    start_seconds: float
    seconds: float
    phase: str
    module: str
    file: str | None
    line: int | None
    shapes: str = ""
