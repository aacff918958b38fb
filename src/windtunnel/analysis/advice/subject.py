"""The rehearsed job as the rules see it, and what an edit of its trace would gain."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from msgspec.structs import replace

from windtunnel.analysis.cost.pricing import PriceBook
from windtunnel.analysis.memory import CONTEXT_BYTES
from windtunnel.analysis.memory.lifetimes import Life, find_peak, list_lives
from windtunnel.analysis.timing import kernel_seconds, predict_step_seconds
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.links import Interconnect
from windtunnel.core.results.common import Gain, Severity
from windtunnel.core.results.run import Memory, Time
from windtunnel.core.trace.entries import BackwardBegins, Collective, Entry, Launch, StepEnds
from windtunnel.core.trace.notes import Usage
from windtunnel.core.trace.parallelism import find_parallelism
from windtunnel.core.trace.shared import Kernel
from windtunnel.core.trace.steps import Steps
from windtunnel.core.trace.trace import Trace

Edit = Callable[[Entry], Iterable[Entry]]
"""Gives the entries that take an entry's place."""
Resize = Callable[[Life], float]
"""Gives the share of an allocation's size that is left."""

WORTH_A_WARNING = 0.03
# Saving memory is worth something only once the job takes this much of the card.
_TIGHT_SHARE = 0.75
_MAX_STEPS, _ENOUGH_ENTRIES = 4, 10_000


@dataclass(frozen=True)
class Subject:
    trace: Trace
    gpu: Gpu
    memory: Memory
    time: Time
    prices: PriceBook
    interconnect: Interconnect | None = None

    @property
    def steps(self) -> Steps:
        return self.trace.steps

    @cached_property
    def window(self) -> list[Sequence[Entry]]:
        """The last steady steps, or all that there is. Each edit prices these again, so they are few."""
        ends = self.steps.ends
        spans = self.steps.steady_spans[-_MAX_STEPS:] or [range(-1, ends[0] if ends else len(self.trace))]
        while sum(map(len, spans[1:])) > _ENOUGH_ENTRIES:
            del spans[0]
        return [self.trace[span.start + 1 : span.stop] for span in spans]

    @cached_property
    def launches(self) -> Counter[Launch]:
        """How often each distinct launch is in the window."""
        return Counter(entry for entry in self.in_window() if type(entry) is Launch)

    @cached_property
    def all_launches(self) -> list[Launch]:
        """Each distinct launch of the whole trace, in the order of first appearance."""
        return list(dict.fromkeys(self.trace.of(Launch)))

    @cached_property
    def lives(self) -> list[Life]:
        """Without the scratch that a kernel does without on a full card."""
        return [life for life in list_lives(self.trace) if life.use != "optional-scratch"]

    @cached_property
    def trained_modules(self) -> set[str]:
        return {life.module for life in self.lives if life.role == "gradients"}

    @cached_property
    def weight_shards(self) -> int:
        """The number of ranks among which each weight is cut up, to be gathered again in a pass."""
        tensor_groups = find_parallelism(self.window, 1).tensor_groups
        gathers = (each for each in self.in_window() if type(each) is Collective and each.operation == "all_gather")
        groups = (each.ranks for each in gathers if each.context.phase == "backward")
        return max((len(ranks) for ranks in groups if ranks not in tensor_groups), default=1)

    @property
    def trains(self) -> bool:
        return self.steps.kind in ("optimizer", "backward")

    @property
    def outside_bytes(self) -> int:
        """The part of the need that no change to tensors can lower."""
        return CONTEXT_BYTES + self.memory.nccl_bytes

    @property
    def allocator_bytes(self) -> int:
        """The rest of the need: tensors, and the gaps between them."""
        return self.memory.needed_bytes - self.outside_bytes

    @property
    def backwards(self) -> list[int]:
        """The position at which each backward pass begins."""
        return self.trace.positions(BackwardBegins)

    @property
    def peak_position(self) -> int:
        """The last at which the allocated peak is reached, since a later step shows what an earlier one left."""
        return self._peak[1]

    @cached_property
    def step_seconds(self) -> float | None:
        """Of the window, so that an edit is compared with its like."""
        return self.seconds_after(lambda entry: [entry]) if self.time.step_seconds else None

    @cached_property
    def busy_seconds(self) -> float:
        """That the GPU spends in kernels in one step."""
        return self.seconds_in(self.launches)

    @property
    def is_memory_short(self) -> bool:
        return not self.memory.fits or self.memory.needed_bytes > _TIGHT_SHARE * self.memory.capacity_bytes

    def in_window(self) -> Iterator[Entry]:
        return (entry for step in self.window for entry in step)

    def uses(self, feature: str) -> list[Usage]:
        return [usage for usage in self.trace.of(Usage) if usage.feature == feature]

    def seconds_in(self, launches: Iterable[Launch]) -> float:
        """That the GPU spends in these distinct launches in one step."""
        return sum(self._price(each.kernel) * self.launches[each] for each in launches) / len(self.window)

    def seconds_after(self, edit: Edit, gpu: Gpu | None = None) -> float | None:
        """The step's time with the edit made, by the same model that times the report."""
        mark = StepEnds("optimizer")  # It overrules the marks within the window, whatever kind its steps are.
        edited: list[Entry] = [mark]
        for step in self.window:
            edited += [*(new for entry in step for new in edit(entry)), mark]
        return predict_step_seconds(Trace(edited), gpu or self.gpu, self.interconnect)

    def bytes_saved(self, resize: Resize) -> int:
        """Of the allocated peak, which may then lie at another moment. Below zero where the change costs memory."""
        return self._peak[0] - find_peak(self.lives, resize)[0]

    def gain(self, edit: Edit | None = None, resize: Resize | None = None, *, change: str | None = None) -> Gain:
        """`change` is the name by which `--try` rehearses the same."""
        before = self.step_seconds
        after = self.seconds_after(edit) if edit and before else None
        gain = self.saving(before - after) if before and after is not None else Gain()
        return replace(gain, memory_bytes=self.bytes_saved(resize) if resize else None, change=change)

    def saving(self, seconds: float) -> Gain:
        seconds = max(seconds, 0)
        return Gain(step_seconds=seconds, step_share=seconds / self.step_seconds if self.step_seconds else None)

    def worth(self, gain: Gain) -> float:
        """A gain as one share, by which gains of different kinds are ranked."""
        memory_share = (gain.memory_bytes or 0) / self.memory.needed_bytes if self.is_memory_short else 0
        return max(gain.step_share or 0, gain.cost_share or 0, memory_share)

    def severity(self, gain: Gain) -> Severity:
        return "warning" if self.worth(gain) >= WORTH_A_WARNING else "info"

    @cached_property
    def _price(self) -> Callable[[Kernel], float]:
        return cache(lambda kernel: kernel_seconds(kernel, self.gpu))

    @cached_property
    def _peak(self) -> tuple[int, int]:
        return find_peak(self.lives)
