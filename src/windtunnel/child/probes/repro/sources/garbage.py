"""What uninitialised memory is made to hold, and NumPy's uninitialised arrays."""

from functools import partial
from types import ModuleType
from typing import Any

from ....imports import when_imported
from ....patches import Function, wrap
from ..callers import Place, direct_place
from ..probe import Probe


def garbage(probe: Probe, place: Place, *, is_fraction: bool) -> float:
    """Small, so that an index stays in range and a weight finite."""
    treatment = probe.meet("empty", place)
    variant = {"free": probe.variant, "pinned": 0, "spared": 1}[treatment]
    return (variant + 1) / 64 if is_fraction else variant % 2


def watch(probe: Probe) -> None:
    def empty(original: Function, *args: Any, **options: Any) -> Any:
        array = original(*args, **options)
        if (place := direct_place()) and type(array).__name__ == "ndarray" and array.dtype.kind in "biufc":
            array.fill(garbage(probe, place, is_fraction=array.dtype.kind in "fc"))
        return array

    def patch(names: tuple[str, ...], numpy: ModuleType) -> None:
        for name in names:
            wrap(numpy, name, empty)

    when_imported("numpy", partial(patch, ("empty", "empty_like")))
