"""Which value to rehearse next, and when the search is over."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isqrt

from windtunnel.core.results.run import Limit, Outcome

_GUIDED_TRIALS = 6
_MOST_FAILURES = 4
# A script may round or clamp its batch, so memory has not stopped following the value until a long stride shows it.
_LONG_STRIDE = 16


@dataclass
class Bracket:
    """What the rehearsals so far have shown."""

    most: int
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    flat: set[int] = field(default_factory=set)
    """The values that fit and took no more memory than the next smaller one."""
    _stride: int = 1

    @property
    def low(self) -> int:
        """The largest value that fits, or zero."""
        return max(self._with("fits"), default=0)

    @property
    def high(self) -> int | None:
        """The next value above that which was rehearsed."""
        return min((value for value in self.outcomes if value > self.low), default=None)

    def next_value(self, forecast: Callable[[], int | None]) -> int | None:
        """None when the search is over. `forecast` gives the likely limit."""
        low, high = self.low, self.high
        if low == self.most or high == low + 1 or self._has_levelled_off():
            return None
        if len(self.outcomes) == 1:
            # A second point, for the forecast. Downwards where there is room, since the data may not stretch further.
            (first,) = self.outcomes
            return first // 2 if first >= 4 or not low else min(2 * first, self.most)
        if low in self.flat and high is None:
            return min(low * _LONG_STRIDE, self.most)
        value = self._towards(forecast())
        return self._power_of_two_near(value) if self._with("failed") else value

    def limit(self) -> Limit:
        if self._has_levelled_off() or self.most in self.flat:
            return "no-effect" if self._has_no_effect() else "levels-off"
        if self.high is None:
            return "upper-bound"
        if self.high > self.low + 1 or self.outcomes[self.high] == "failed":
            return "failure"
        return "memory" if self.outcomes[self.high] == "out-of-memory" else "growth"

    def _towards(self, guess: int | None) -> int:
        """The forecast while it does well. Where it proves wrong, ever longer strides from it, and then halving."""
        low, high = self.low, self.high or self.most + 1
        middle = max(isqrt(low * high), low + 1) if self.high else min(low * _LONG_STRIDE, self.most)
        if guess is None or (len(self.outcomes) >= _GUIDED_TRIALS and len(self.outcomes) % 2 and self.high):
            return middle
        if low < guess < high or (self.high is None and guess >= high):
            return min(guess, self.most)
        stride, self._stride = self._stride, self._stride * 4
        return min(low + stride, middle) if guess <= low else max(high - stride, middle)

    def _power_of_two_near(self, value: int) -> int | None:
        """A script that refuses a value most often wants it to divide something, or has run out of data."""
        low, high = self.low, self.high or self.most + 1
        powers = [1 << n for n in range(low.bit_length(), (high - 1).bit_length())]
        if not powers or len(self._with("failed")) >= _MOST_FAILURES:
            return None
        if self.outcomes.get(high) == "failed" and high.bit_count() == 1:
            return powers[len(powers) // 2]
        return max((power for power in powers if power <= value), default=powers[0])

    def _has_levelled_off(self) -> bool:
        risen = max((value for value in self._with("fits") if value not in self.flat), default=0)
        return self.high is None and self.low >= risen * _LONG_STRIDE > 0

    def _has_no_effect(self) -> bool:
        return len(self.flat) == len(self.outcomes) - 1 > 0

    def _with(self, outcome: Outcome) -> list[int]:
        return [value for value, each in self.outcomes.items() if each == outcome]
