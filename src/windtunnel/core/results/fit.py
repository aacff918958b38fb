"""The result of a search for the largest value that fits."""

from typing import Literal

import msgspec

from windtunnel.core.results.common import Status

Outcome = Literal["fits", "out-of-memory", "no-verdict", "failed"]
Limit = Literal["memory", "growth", "upper-bound", "failure", "levels-off", "no-effect"]


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One rehearsal of the search."""

    value: int
    outcome: Outcome
    needed_bytes: int | None = None
    """As in the report's `memory`. None where the script failed."""
    error: str | None = None


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    option: str
    """What was varied, as the user named it."""
    largest: int | None
    """The largest value that was seen to fit. None where none does, or where memory does not follow the value."""
    limited_by: Limit
    """Only `memory` and `growth` mean that the next value was rehearsed and does not fit."""
    recommended: int | None = None
    """A round value, seen to fit, that leaves about a tenth of the card free."""
    projected: int | None = None
    """About where the card would be full, when the search ended before that. Never rehearsed."""
    fixed_bytes: int | None = None
    """With the CUDA context, and without the allocator's slack."""
    bytes_per_sample: int | None = None
    """For each unit of the value, at the moment of the peak."""
    reported_value: int
    """The value at which the rest of the report was rehearsed."""
    trials: list[Trial]
    """In the order they were made."""

    @property
    def status(self) -> Status:
        if self.largest is not None:
            return Status.GOOD
        return Status.BAD if self.limited_by in ("memory", "no-effect") else Status.NO_VERDICT
