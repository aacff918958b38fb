"""How far apart two training states are, part by part."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from windtunnel.diagnose.repro.compare.history import State
from windtunnel.diagnose.repro.samples import gap, largest

_NEGLIGIBLE_GRADIENT = 1e-5
_SAME_SETTING = 1e-6


class Gap(NamedTuple):
    relative: float
    detail: str = ""


class Ruler:
    """Measures against the largest that a part has been, since a gradient near zero is all rounding."""

    def __init__(self) -> None:
        self._scales: defaultdict[str, float] = defaultdict(float)
        self._names: list[str] = []
        self._adrift: set[int] = set()

    def measure(self, first: State, second: State) -> dict[str, Gap]:
        """In the order in which a difference spreads through a step."""
        self._names = second.names or self._names
        gaps = {"loss": self._loss_gap(first, second)} if first.losses and second.losses else {}
        if "gradients" in first.sketches:
            self._find_adrift(first.sketches["gradients"].numbers)
        parts = sorted(first.sketches | second.sketches, key=lambda part: (part == "weights", part != "gradients"))
        for part in parts:
            one, other = first.sketches.get(part), second.sketches.get(part)
            if one is None or other is None:
                gaps[part] = Gap(math.inf, f"the {'first' if one is None else 'second'} run has none")
            elif one.digest != other.digest:
                gaps[part] = self._gap(part, one.numbers, other.numbers)
        return gaps

    def _loss_gap(self, first: State, second: State) -> Gap:
        one, other = losses_of(first, second)
        self._scales["loss"] = max(self._scales["loss"], largest([one, other]))
        return Gap(gap(one, other) / (self._scales["loss"] or 1.0), f"{one:.7g} against {other:.7g}")

    def _find_adrift(self, gradients: Sequence[float]) -> None:
        """Where the true gradient is zero, as for attention's key bias, Adam makes a full update of the rounding."""
        floor = _NEGLIGIBLE_GRADIENT * largest(gradients)
        self._adrift |= {at for at, value in enumerate(gradients) if 0 < abs(value) < floor}

    def _gap(self, part: str, one: list[float], other: list[float]) -> Gap:
        if len(one) != len(other):
            return Gap(math.inf, "the two models have different parameters")
        gaps = [
            0.0 if part == "weights" and at in self._adrift else value for at, value in enumerate(map(gap, one, other))
        ]
        sizes = [math.hypot(*filter(math.isfinite, values)) for values in (one, other)]
        self._scales[part] = max(self._scales[part], *sizes)
        # The digests differ, so the gap is not zero even if the sample misses it.
        relative = max(math.hypot(*gaps) / (self._scales[part] or 1.0), math.ulp(0.0))
        detail = f"by {relative:.1e} of their size"
        if self._names and part != "outputs" and any(gaps):
            detail += f", most in {self._names[gaps.index(max(gaps)) * len(self._names) // len(gaps)]}"
        if all(sizes) and abs(math.log(sizes[1] / sizes[0])) > 0.4:
            detail += f"; the second run's are {sizes[1] / sizes[0]:.3g} times the first's"
        return Gap(relative, detail)


def losses_of(first: State, second: State) -> tuple[float, float]:
    """Micro-batch losses are added up, or averaged where that comes closer: scripts divide in either place."""
    one, other = ([math.nan if loss is None else loss for loss in state.losses] for state in (first, second))
    readings = [(sum(one), sum(other))]
    if one and other and len(one) != len(other):
        readings.append((sum(one) / len(one), sum(other) / len(other)))
    return min(readings, key=lambda pair: gap(*pair))


def changed_setting(first: State, second: State) -> tuple[str, str] | None:
    for name, one in first.settings.items():
        other = second.settings.get(name)
        if one is not None and other is not None and not math.isclose(one, other, rel_tol=_SAME_SETTING):
            return f"hyperparameter {name}", f"{one:.6g} against {other:.6g}"
    return None
