"""The result of comparing cards."""

from collections.abc import Sequence
from math import inf

import msgspec

from windtunnel.core.results.common import Finding, Status
from windtunnel.core.results.cost import Cost


class Candidate(msgspec.Struct, frozen=True, kw_only=True):
    """The job on one card. Fields mean what they mean in a rehearsal's report."""

    gpu: str
    gpu_count: int
    capacity_bytes: int
    fits: bool | None = None
    is_narrow: bool = False
    needed_bytes: int | None = None
    error: str | None = None
    """Why the script could not be rehearsed on this card."""
    step_seconds: float | None = None
    step_seconds_range: tuple[float, float] | None = None
    total_seconds: float | None = None
    cost: Cost = Cost()
    micro_batch: int | None = None
    """With a global batch, this times `accumulation_steps` times `gpu_count` is that batch."""
    accumulation_steps: int | None = None
    """None where no global batch was given."""
    smallest_mig_slice: str | None = None
    """The smallest part of this card that the job fits on."""
    was_rehearsed: bool = True
    """False where another card's rehearsal holds for this one."""
    is_like_for_like: bool = True
    """False where a step does other work here than on the card of `--gpu`, and the cost counts steps."""
    findings: list[Finding] = []
    """The errors and warnings on this card, without the advice."""

    @property
    def qualifies(self) -> bool:
        return bool(self.fits and self.cost.meets_limits)

    @property
    def seconds(self) -> float:
        """What speeds are compared by. Steps of different batches are alike only as whole runs."""
        return self.total_seconds or self.step_seconds or inf

    @property
    def is_undecided(self) -> bool:
        return self.error is None and (self.fits is None or (self.fits and self.cost.meets_limits is None))


def comparison_status(candidates: Sequence[Candidate]) -> Status:
    if any(each.qualifies for each in candidates):
        return Status.GOOD
    is_open = any(each.is_undecided for each in candidates) or all(each.error for each in candidates)
    return Status.NO_VERDICT if is_open else Status.BAD
