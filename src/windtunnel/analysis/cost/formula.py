"""Time and cost from a count of operations, and the same arithmetic solved for the GPUs or for the work."""

from dataclasses import dataclass
from typing import NamedTuple

from windtunnel.analysis.cost.bill import Bill, make_bill
from windtunnel.analysis.cost.search import fewest, largest
from windtunnel.analysis.cost.terms import Terms

FLOPS_PER_PARAMETER_AND_TOKEN = 6
"""Two forward and four backward (Kaplan et al., arXiv 2001.08361)."""
MOST_GPUS = 10_000_000
_FLOPS_RANGE = 1.0, 1e40


class Answer(NamedTuple):
    flops: float
    gpu_count: int
    bill: Bill


@dataclass(frozen=True)
class Formula:
    peak_tflops: float
    mfu: float
    per_gpu_hour: float | None
    terms: Terms
    least_gpus: int = 1

    def bill(self, flops: float, gpu_count: int) -> Bill:
        seconds = flops / (gpu_count * self.peak_tflops * 1e12 * self.mfu)
        return make_bill(seconds, gpu_count, self.per_gpu_hour, self.terms.extras)

    def solve(self, flops: float | None, gpu_count: int | None) -> Answer | None:
        """Whatever is None is solved for. None where nothing meets the limits."""
        deadline, budget = self.terms.deadline_seconds, self.terms.budget

        def is_on_time(count: int) -> bool:
            work = flops or self.most_flops(count, budget=budget)
            return bool(count >= self.least_gpus and work and deadline and self.bill(work, count).seconds <= deadline)

        if not (gpu_count := gpu_count or fewest(is_on_time, MOST_GPUS)):
            return None
        flops = flops or self.most_flops(gpu_count, budget=budget, deadline_seconds=deadline)
        return Answer(flops, gpu_count, self.bill(flops, gpu_count)) if flops else None

    def most_flops(
        self, gpu_count: int, *, budget: float | None, deadline_seconds: float | None = None
    ) -> float | None:
        def is_within(flops: float) -> bool:
            bill = self.bill(flops, gpu_count)
            is_late = deadline_seconds is not None and bill.seconds > deadline_seconds
            return not is_late and (budget is None or (bill.total or 0) <= budget)

        return largest(is_within, *_FLOPS_RANGE)
