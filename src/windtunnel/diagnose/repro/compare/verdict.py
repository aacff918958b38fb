"""Telling rounding from a different computation, step by step, and naming the state that differs first."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from windtunnel.core.results.repro import Divergence
from windtunnel.diagnose.repro.compare.distance import Gap, Ruler, changed_setting, losses_of
from windtunnel.diagnose.repro.compare.history import History, Operator, State
from windtunnel.diagnose.repro.samples import decode, loss_growth, measure

_RESULTS = ("loss", "weights", "outputs")
# Rounding grows by degrees. A flipped ReLU makes it jump, but not this far past the tolerance in one step.
_JUMP_PAST_TOLERANCE = 100
_JUMP_FROM_LAST_STEP = 30
_FIRST_ROUNDING_OF_WEIGHTS = 0.1


class Event(NamedTuple):
    step: int
    state: str
    detail: str


@dataclass
class Walk:
    """What two histories show, read side by side."""

    tolerance: float
    steps: int = 0
    largest: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    first_excess: Event | None = None
    first_jump: Event | None = None
    """A difference that rounding cannot have made."""
    unlike: set[str] = field(default_factory=set)
    """Which of the batch and the random state have differed so far."""

    @property
    def results_agree(self) -> bool:
        return all(self.largest[part] <= self.tolerance for part in _RESULTS)

    @property
    def verdict(self) -> Literal["identical", "rounding", "amplified-rounding", "different"]:
        if self.results_agree:
            return "rounding" if any(self.largest[part] for part in _RESULTS) else "identical"
        return "different" if self.first_jump else "amplified-rounding"


def walk(first: History, second: History, offset: int, tolerance: float) -> Walk:
    """The second history's first step goes with the one after `offset` in the first."""
    found, ruler = Walk(tolerance), Ruler()
    start = first.steps[offset - 1] if offset else first.start
    if start and second.start:
        # Gradients belong to a step, and the second run has not taken one.
        kept = {part: sketch for part, sketch in start.sketches.items() if part != "gradients"}
        gaps = ruler.measure(State(sketches=kept), second.start)
        for part, gap in sorted(gaps.items(), key=lambda entry: entry[0] != "weights"):
            if gap.relative > tolerance and not found.first_jump:
                found.first_excess = found.first_jump = Event(offset + 1, f"initial {part}", gap.detail)
    for step, (one, other) in enumerate(zip(first.steps[offset:], second.steps, strict=False), offset + 1):
        _take_step(found, step, one, other, ruler.measure(one, other))
    return found


def _take_step(found: Walk, step: int, one: State, other: State, gaps: dict[str, Gap]) -> None:
    before = max(found.largest.values(), default=0.0)
    now = max((gap.relative for gap in gaps.values()), default=0.0)
    inputs = {"batch": one.batch != other.batch, "random state": one.generator != other.generator}
    newly_unlike = [name for name, differs in inputs.items() if differs and name not in found.unlike]
    excess = next((Event(step, part, gap.detail) for part, gap in gaps.items() if gap.relative > found.tolerance), None)
    jump = None
    if excess and excess.state in ("loss", "gradients") and newly_unlike:
        also = " So does torch's random state." if len(newly_unlike) > 1 else ""
        jump = Event(step, newly_unlike[0], f"and with it the {excess.state}: {excess.detail}.{also}".rstrip("."))
    elif setting := changed_setting(one, other):
        jump = Event(step, *setting)
    elif excess and (not before or now > max(_JUMP_PAST_TOLERANCE * found.tolerance, _JUMP_FROM_LAST_STEP * before)):
        jump = excess
    elif not before and gaps.get("weights", Gap(0)).relative > _FIRST_ROUNDING_OF_WEIGHTS * found.tolerance:
        jump = Event(step, "weights", gaps["weights"].detail)
    found.first_jump = found.first_jump or jump
    found.first_excess = found.first_excess or excess
    found.unlike.update(newly_unlike)
    found.steps += 1
    for part, gap in gaps.items():
        found.largest[part] = max(found.largest[part], gap.relative)


def find_offset(first: History, second: History, *, has_read_leftovers: bool) -> int:
    """How many of the first run's steps the second skipped, by whose weights it starts from."""
    if first.start is None or second.start is None:
        return 0
    start = State(sketches={"weights": second.start.sketches["weights"]})
    gaps = [
        Ruler().measure(State(sketches={"weights": state.sketches["weights"]}), start).get("weights", Gap(0)).relative
        for state in (first.start, *first.steps)
    ]
    nearest = gaps.index(min(gaps))
    is_clear = gaps[nearest] == 0 or (
        math.isfinite(gaps[0]) and gaps[nearest] < gaps[0] / (2 if has_read_leftovers else 10)
    )
    return nearest if is_clear else 0


def locate(first: History, second: History, offset: int, event: Event, tolerance: float) -> Divergence:
    pairs = [losses_of(one, other) for one, other in zip(first.steps[offset:], second.steps, strict=False)]
    growth = loss_growth([pair[0] for pair in pairs], [pair[1] for pair in pairs], offset + 1)
    found = Divergence(step=event.step, reaches="loss" if event.state == "loss" else "weights", loss_growth=growth)
    if event.step > 1 or (apart := _first_operator_apart(first, second, tolerance)) is None:
        return found
    operator, twin = apart
    facts = {name: getattr(operator, name) for name in ("file", "line", "module", "device", "dtype", "shape")}
    size = twin and measure(decode(twin.dtype, twin.sample), decode(operator.dtype, operator.sample))
    return msgspec.structs.replace(found, operator=operator.name, size=size, **facts)


def _first_operator_apart(first: History, second: History, tolerance: float) -> tuple[Operator, Operator | None] | None:
    """Lines are no part of the match, since the script may have been edited."""
    waiting: defaultdict[tuple[object, ...], deque[Operator]] = defaultdict(deque)
    for operator in first.operators:
        waiting[operator.name, operator.module, operator.shape].append(operator)
    unmatched = None
    for operator in second.operators:
        if not (twins := waiting[operator.name, operator.module, operator.shape]):
            unmatched = unmatched or operator
            continue
        twin = twins.popleft()
        size = measure(decode(twin.dtype, twin.sample), decode(operator.dtype, operator.sample))
        if size and size.relative > tolerance:
            # An operator that only this run has, straight before, is what changed.
            return (unmatched, None) if unmatched else (operator, twin)
        unmatched = None
    return None
