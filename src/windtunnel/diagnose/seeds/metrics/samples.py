"""What is looked for, and what the readers of each format yield."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from windtunnel.core.results.seeds import Pick


class NoMetricError(Exception):
    """A run gave no usable value. The message completes "Seed 3: ..."."""

    def __init__(self, message: str, nearest: str | None = None) -> None:
        super().__init__(message)
        self.nearest = nearest
        """The name that the user most likely meant."""


@dataclass(frozen=True)
class Metric:
    name: str
    pick: Pick = "last"
    pattern: re.Pattern[str] | None = None
    """Finds the value in text, in place of the name."""
    is_default: bool = False
    """Whether the user named none."""


class Sample(NamedTuple):
    name: str
    """As the script spelt it, with what qualifies it: `val loss`, `log_history/eval_loss`."""
    value: float | None
    """None for a null or a blank, which is how some writers save a NaN."""
    text: str
    problem: str | None = None
    """Why text that stands where the value should cannot be read as one."""
    split: str | None = None
    """`train`, `validation` or `test`, where its line says so ahead of it."""


@functools.lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Case and the kind of separator do not tell two names apart."""
    return re.sub(r"[\s_/-]+", "_", name.strip().casefold())


@functools.lru_cache(maxsize=4096)
def ends_with(name: str, wanted: str) -> bool:
    """Whether `name` is `wanted` under a heading: `train/loss` and `train loss` are for `loss`, `aux_loss` is not."""
    return any(normalise(name[mark.end() :]) == normalise(wanted) for mark in re.finditer("[ /]", name))
