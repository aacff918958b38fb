"""The entries of a trace that tell how long the whole job is."""

from typing import NamedTuple


class Batch(NamedTuple):
    """A DataLoader gave a batch."""

    loader: int
    per_epoch: int | None
    """None where the loader has no length."""


class PlannedSteps(NamedTuple):
    """A training library worked out how many updates it has before it."""

    library: str
    steps: int


class Schedule(NamedTuple):
    """Where a learning-rate scheduler with an end stands, at an update. Its unit is whatever it is stepped by."""

    name: str
    length: int
    position: int
