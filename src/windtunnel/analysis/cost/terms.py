"""All that the user says about money and time, apart from the job itself."""

from dataclasses import dataclass, field
from typing import NamedTuple

from windtunnel.analysis.cost.pricing import PriceBook


class Delay(NamedTuple):
    """A share of the training time, or a time in all."""

    share: float = 0.0
    seconds: float = 0.0


class Charge(NamedTuple):
    """A share of the GPUs' bill, or an amount: once, or for each period that they are held."""

    share: float = 0.0
    amount: float = 0.0
    period_seconds: float | None = None


class Failures(NamedTuple):
    mean_seconds: float
    is_per_gpu: bool
    """Whether each GPU fails that often, so that a job on many fails more often."""
    restart_seconds: float

    def mean_seconds_on(self, gpu_count: int) -> float:
        return self.mean_seconds / gpu_count if self.is_per_gpu else self.mean_seconds


@dataclass(frozen=True)
class Extras:
    """What arithmetic on steps leaves out. Nothing is counted that was not asked for."""

    checkpoint_seconds: float | None = None
    checkpoint_interval_seconds: float | None = None
    """None is the best one."""
    failures: Failures | None = None
    validation: Delay | None = None
    data_stalls: Delay | None = None
    idle: Delay | None = None
    storage: Charge | None = None
    network: Charge | None = None
    discount: float | None = None
    margin: float | None = None


@dataclass(frozen=True)
class Length:
    """How long a rehearsed job is. At most one is given."""

    steps: int | None = None
    tokens: int | None = None
    epochs: float | None = None


@dataclass(frozen=True)
class Terms:
    prices: PriceBook = field(default_factory=PriceBook)
    extras: Extras = Extras()
    length: Length = Length()
    deadline_seconds: float | None = None
    budget: float | None = None
