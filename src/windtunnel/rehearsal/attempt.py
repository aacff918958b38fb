"""One run of the script on the virtual GPU, and what came of it."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from windtunnel.analysis.cost import Terms
from windtunnel.analysis.memory import usable_bytes
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.links import Interconnect
from windtunnel.core.trace.entries import End, Entry, Tag
from windtunnel.core.trace.file import FILE_NAME, OTHER_PROCESS_FILE_NAME, read_trace
from windtunnel.core.trace.host import HostUse, TrainingState
from windtunnel.core.trace.notes import Note
from windtunnel.core.trace.steps import Steps, find_steps
from windtunnel.rehearsal.world import World
from windtunnel.runtime import ChildRun, Interpreter, Job, Limits, run_child
from windtunnel.runtime import Output as Output

StepsWanted = int | Literal["auto", "all"]
E = TypeVar("E")

_OF_THE_WHOLE_RUN = Tag | Note | HostUse | TrainingState
_ENVIRONMENT = {
    # transformers would download compiled kernels once it sees CUDA.
    "USE_HUB_KERNELS": "0",
}


@dataclass(frozen=True)
class Setup:
    job: Job
    gpu: Gpu
    interpreter: Interpreter
    steps: StepsWanted = "auto"
    limits: Limits = field(default_factory=Limits)
    allow_write: tuple[Path, ...] = ()
    world: World = field(default_factory=World)
    interconnect: Interconnect = field(default_factory=Interconnect)
    terms: Terms = field(default_factory=Terms)
    changes: tuple[str, ...] = ()
    """What `--try` applies."""
    compile_failure: str | None = None
    """Why compiled code could not be rehearsed in an earlier attempt, so that it now runs eagerly."""


@dataclass(frozen=True)
class Attempt:
    entries: list[Entry]
    child: ChildRun
    other_process: str | None = None
    """`LINE:FILE`, if a second process used the GPU."""

    @cached_property
    def steps(self) -> Steps:
        return find_steps(self.entries)

    @cached_property
    def end(self) -> End | None:
        """None where the child was killed, crashed or left without a word."""
        return next(reversed(self.all(End)), None)

    def all(self, kind: type[E]) -> list[E]:
        return [entry for entry in self.entries if type(entry) is kind]


def card_facts(gpu: Gpu) -> dict[str, object]:
    """All that the child can read of the card, by the names under which it records each read."""
    facts = {name: getattr(gpu, name) for name in ("name", "compute_capability", "sm_count", "capacity_bytes")}
    return facts | {"has_nvlink": bool(gpu.nvlink_bytes_per_second)}


def attempt(setup: Setup, output: Output, errors_to_raise: int | None = None) -> Attempt:
    """After `errors_to_raise` out-of-memory errors the script is let past the card's size. None is never."""
    gpu, world = setup.gpu, setup.world
    settings = {
        "card": card_facts(gpu),
        "rank": world.settings(),
        "limit_bytes": usable_bytes(gpu),
        "steps": setup.steps,
        "changes": setup.changes,
        "compile_failure": setup.compile_failure,
        "errors_to_raise": errors_to_raise,
    }
    with run_child(
        world.start(setup.job),
        setup.interpreter,
        "rehearse",
        settings,
        limits=setup.limits,
        allow_write=setup.allow_write,
        output=output,
        environment=_ENVIRONMENT | world.environment(),
    ) as child:
        trace, marker = child.folder / FILE_NAME, child.folder / OTHER_PROCESS_FILE_NAME
        entries = read_trace(trace) if trace.exists() else []
        return _cut_to(
            setup.steps, Attempt(entries, child, os.fsdecode(marker.read_bytes()) if marker.exists() else None)
        )


def _cut_to(wanted: StepsWanted, result: Attempt) -> Attempt:
    """The child runs past the wanted steps while it waits to see whether they are the true ones."""
    ends, end = result.steps.ends, result.end
    if not isinstance(wanted, int) or len(ends) <= wanted or not end or end.reason not in ("script-ended", "budget"):
        return result
    kept = [entry for entry in result.entries[ends[wanted - 1] + 1 :] if isinstance(entry, _OF_THE_WHOLE_RUN)]
    return Attempt([*result.entries[: ends[wanted - 1] + 1], *kept, End("steps")], result.child, result.other_process)
