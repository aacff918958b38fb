"""The values that a healthy run would give, for a script that reads what a rehearsal does not compute."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...core.trace.entries import Guess, GuessKind
from ...core.trace.file import TraceWriter
from ...core.trace.shared import Context, Frame
from .contents import Bounds, Shares, Typical, Values
from .memory import buffer_of

# A float starts under 1, where probabilities and clipping thresholds lie, and falls with every step as a loss does.
_FIRST_FLOAT, _LAST_FLOAT = 0.9, 0.5
_HALF_WAY_STEPS = 50
# A line that reads again and again with no step between is waiting for convergence, so floats then shrink.
_READS_BEFORE_CONVERGING = 20
_SMALLEST_FLOAT = 1e-30
_READS_OF_AN_ENDLESS_LOOP = 20_000


class Guesser:
    def __init__(self, trace: TraceWriter, give_up: Callable[[str], NoReturn]) -> None:
        self._trace = trace
        self._give_up = give_up
        self._step_ends: list[int] = []
        self._reads: Counter[Frame | None] = Counter()
        self._most_reads = 0
        self._choices = 0

    def step_ended(self, last_buffer_id: int, *, is_update: bool) -> None:
        if is_update:
            self._step_ends.append(last_buffer_id)
        self._reads.clear()
        self._most_reads = 0

    @property
    def share_correct(self) -> float:
        """The share of an undecided mask that is true. It rises with the steps, as an accuracy does."""
        return 1.3 - self._float_after(len(self._step_ends))

    def typical(self, tensor: torch.Tensor) -> Any:
        """One value to stand for all of a device tensor."""
        buffer = buffer_of(tensor)
        if isinstance(buffer.content, Typical):
            return buffer.content.value
        if isinstance(buffer.content, Values) and tensor.numel():
            return buffer.content.view(tensor)[(0,) * tensor.dim()].item()
        if isinstance(buffer.content, Bounds):
            return min(max(buffer.content.lowest, 0), buffer.content.highest)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.dtype is torch.bool  # As an integer it is 0, which is a valid index and LAPACK's "no error".
        # By the step that made it, so that a new loss beats the best so far when both are on the device.
        value = self._float_after(bisect_left(self._step_ends, buffer.id))
        return max(value * 0.5 ** max(self._most_reads - _READS_BEFORE_CONVERGING, 0), _SMALLEST_FLOAT)

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host tensor of its shape: its values where they are kept, else its typical one, broadcast."""
        content = buffer_of(tensor).content
        if isinstance(content, Values):
            return content.view(tensor)
        value = content.value if isinstance(content, Shares) else self.typical(tensor)
        return torch.tensor(value, device="cpu").to(tensor.dtype).expand(tensor.shape)

    def balanced_choices(self, count: int, options: int) -> torch.Tensor:
        """Indices that take each option in turn: a balanced router's, or tokens that seldom end a text."""
        self._choices += 1
        return (torch.arange(count, device="cpu") + options // 2 + self._choices) % max(options, 1)

    def was_read(self, tensor: torch.Tensor, context: Context) -> None:
        """The script takes this tensor's values to the host."""
        content = buffer_of(tensor).content
        if (isinstance(content, Values) and not content.guessed) or not tensor.numel():
            return
        value = self.typical(tensor)
        if tensor.dtype is torch.bool:
            self.record(context, "bool", str(bool(value)), is_health_check(content))
        elif tensor.is_floating_point() or tensor.is_complex():
            self.record(context, "float", f"{value:.3g}", is_health_check(content))
        else:
            self.record(context, "int", str(int(value)), is_health_check(content))

    def record(self, context: Context, kind: GuessKind, value: str, health_check: bool = False) -> None:
        self._trace.add(Guess(context, kind, value, health_check))
        if health_check:
            return
        self._reads[context.stack] += 1
        self._most_reads = max(self._most_reads, self._reads[context.stack])
        if kind == "bool" and self._reads[context.stack] > _READS_OF_AN_ENDLESS_LOOP:
            self._give_up("This loop waits for a value from the GPU, which a rehearsal can only guess.")

    @staticmethod
    def _float_after(steps: int) -> float:
        return _LAST_FLOAT + (_FIRST_FLOAT - _LAST_FLOAT) / (1 + steps / _HALF_WAY_STEPS)


def is_health_check(content: object) -> bool:
    return isinstance(content, Typical) and content.is_health_check
