"""Reading what `child/probes/repro` wrote about one run."""

import contextlib
import json
import pickle
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from windtunnel.core.results.guard import GuardReport
from windtunnel.core.results.repro import StepKind
from windtunnel.runtime.session import OUTPUT_FILE_NAME

LEARNED = 1
PARTIAL = 2
_STEP_KINDS: tuple[StepKind, ...] = ("optimizer", "backward", "forward")


class Site(NamedTuple):
    role: str
    """`compute`, `random`, `empty` or `input`; `step`; or a result: `loss`, `weights`, `output`, `read`, `batch`.
    A `peek` is a read that torch makes for itself."""
    operator: str
    file: str | None
    line: int | None
    module: str | None
    backward: bool
    device: str


class Record(NamedTuple):
    """One tensor that was produced. See `child/probes/repro/fingerprints.py`."""

    position: int
    site: Site
    digest: int
    inputs_digest: int
    inputs: tuple[int, ...]
    """The positions of the records that wrote its inputs."""
    flags: int
    dtype: str
    shape: tuple[int, ...]
    sample: bytes


class Observation(NamedTuple):
    """The first use of a source of difference at a line."""

    what: str
    file: str | None
    line: int | None
    through: str = "nothing"
    """`library` or `import` where the line did not use it directly."""
    process: str | None = None
    position: int = 0


class Run:
    def __init__(self, folder: Path, guard: GuardReport, seconds: float, entropy_seed: int) -> None:
        self.folder = folder
        self.guard = guard
        self.seconds = seconds
        self.entropy_seed = entropy_seed
        self.notes: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        with contextlib.suppress(FileNotFoundError), (folder / "notes").open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # A worker was killed in the middle of a line.
                    note = json.loads(line)
                    self.notes[note["note"]].append(note)

    @property
    def output(self) -> Path:
        return self.folder / OUTPUT_FILE_NAME

    @property
    def was_cut(self) -> bool:
        return bool(self.notes["cut"])

    @cached_property
    def step_kind(self) -> StepKind | None:
        seen = {note["kind"] for note in self.notes["step"]}
        return next((kind for kind in _STEP_KINDS if kind in seen), None)

    @cached_property
    def processes(self) -> list[str]:
        return sorted(log.stem for log in self.folder.glob("*.log") if log.stat().st_size)

    @cached_property
    def trainers(self) -> list[str]:
        """The processes that take steps."""
        return sorted({note["process"] for note in self.notes["step"] if note["kind"] == self.step_kind})

    def steps(self, process: str | None = None) -> list[dict[str, Any]]:
        """Of the first process that takes any, unless another is named."""
        process = process if process in self.trainers else next(iter(self.trainers), None)
        return [note for note in self.notes["step"] if (note["process"], note["kind"]) == (process, self.step_kind)]

    @cached_property
    def observations(self) -> list[Observation]:
        return [
            Observation(note["what"], note["file"], note["line"], note["through"], note["process"], note["index"])
            for note in self.notes["sighting"]
        ]

    @cached_property
    def sites(self) -> dict[Site, str]:
        """Each site with a dtype that it produced, in order of first use."""
        return {record.site: record.dtype for process in self.processes for record in self.records(process)}

    @property
    def devices(self) -> list[str]:
        """The accelerators that were used, else the CPU."""
        return sorted({site.device for site in self.sites} - {"", "cpu"}) or ["cpu"]

    @property
    def setup(self) -> dict[str, str]:
        notes = [note for note in self.notes["setup"] if note["process"] in (self.trainers[:1] or ["main"])]
        return dict(notes[-1]["facts"]) if notes else {}

    def discard_logs(self) -> None:
        """They are large, and the notes are all that is needed once a run has been compared."""
        for process in self.processes:
            (self.folder / f"{process}.log").unlink()

    def records(self, process: str) -> Iterator[Record]:
        """One batch is in memory at a time. The pickles are our own child's, and never leave this machine."""
        ending = contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError)
        with ending, (self.folder / f"{process}.log").open("rb") as log:
            while True:
                start, batch = pickle.load(log)
                for position, (site, *rest) in enumerate(batch, start):
                    yield Record(position, Site._make(site), *rest)
