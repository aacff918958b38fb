"""A run's folder, and the records in it. They alone say what has run: `study.json` is a summary of them."""

import contextlib
import json
import os
import re
import signal
from collections.abc import Collection
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from windtunnel.core.errors import InputError

FORMAT = 1
_ROOM_BYTES = 8192
_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}

T = TypeVar("T", bound=msgspec.Struct)


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """Written before a run starts."""

    format: int = FORMAT
    command: list[str]
    directory: str
    environment: dict[str, str]
    """What is added to the user's."""
    metric_file: str | None
    alone: bool
    """Whether no other run was going on beside it."""
    time_limit_seconds: float | None = None
    linger_seconds: float = 0
    """How long processes may outlive a script that ended well."""
    slurm_name: str | None = None
    """The name of the job array. It is known before the job's id, so a kill while submitting loses no job."""
    slurm_index: int = 0


class Ending(msgspec.Struct, frozen=True, kw_only=True):
    """Written once the script has ended, by itself or at its time limit, and its metric files are kept."""

    format: int = FORMAT
    returncode: int
    started: float
    seconds: float
    metric_files: list[str] = []
    """The copies, from oldest to newest, relative to `RunFolder.kept`."""
    ran_out_of_time: bool = False
    left_running: list[str] = []
    """The names of the processes that outlived the script and had to be stopped."""
    disk_was_full: bool = False

    @property
    def was_killed(self) -> bool:
        return self.returncode in _FROM_OUTSIDE and not self.ran_out_of_time


class Note(msgspec.Struct, frozen=True):
    """A line from `child.seeding`, in the format of the order beside it."""

    kind: Literal["seed", "source", "variable", "data", "write", "rewrite", "append"]
    """A call that seeds a generator; code or settings that were loaded, and an environment variable that they name;
    another file that was read; a file that was written anew, read and then written anew, or added to."""
    name: str
    value: str = ""
    """The seed, the CRC-32 of the content, or the size and time of data."""
    file: str | None = None
    line: int | None = None


def sources(notes: Collection[Note], kind: str = "source") -> set[tuple[str, str]]:
    """The path and digest of each version of the code and settings, or of the data. What runs write is neither."""
    written = {note.name for note in notes if note.kind in ("write", "rewrite", "append")}
    loaded = {(os.path.abspath(note.name), note.value) for note in notes if note.kind == kind}
    return {(path, digest) for path, digest in loaded if path not in written}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "output.log"
        # Apart from the log and our records, since scripts empty their output folder, or refuse one that is not empty.
        self.files = path / "files"
        self._ours = path / "records"
        self.kept = self._ours / "metric-files"

    def begin(self, order: Order) -> None:
        """Make the folder new. An earlier attempt is moved aside, or the script might resume from its checkpoint."""
        if self.log.exists() or any(self.files.glob("*")) or self.ending():
            numbers = [int(other.name.rpartition("-")[2]) for other in self._earlier_attempts()]
            self.path.rename(f"{self.path}.attempt-{max(numbers, default=0) + 1}")
        for folder in (self._ours, self.files):
            folder.mkdir(parents=True, exist_ok=True)
        # Room for the ending, so that a run which fills the disk with its last checkpoint is not lost.
        (self._ours / "room").write_bytes(bytes(_ROOM_BYTES))
        write_record(self._ours / "order.json", order)

    def end(self, ending: Ending) -> None:
        (self._ours / "room").unlink(missing_ok=True)
        write_record(self._ours / "ending.json", ending)

    def order(self) -> Order | None:
        return _read_record(self._ours / "order.json", Order)

    def ending(self) -> Ending | None:
        return _read_record(self._ours / "ending.json", Ending)

    def notes(self) -> list[Note]:
        notes = []
        with contextlib.suppress(FileNotFoundError), (self._ours / "notes.jsonl").open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, msgspec.ValidationError):  # A kill can cut the last line short.
                    notes.append(msgspec.convert(json.loads(line), Note))
        return notes

    def attempts(self) -> int:
        return sum(folder.log.exists() for folder in map(RunFolder, [self.path, *self._earlier_attempts()]))

    def _earlier_attempts(self) -> list[Path]:
        others = self.path.parent.glob(f"{self.path.name}.attempt-*")
        return [other for other in others if re.search(r"\.attempt-\d+$", other.name)]


def write_record(file: Path, record: msgspec.Struct) -> None:
    """Whole or not at all, even if the power fails."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("w", encoding="ascii") as text:
            # The standard encoder carries a path that is not valid UTF-8.
            json.dump(msgspec.to_builtins(record), text, indent=2)
            text.flush()
            os.fsync(text.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _read_record(file: Path, kind: type[T]) -> T | None:
    try:
        fields = json.loads(file.read_bytes())
        if fields["format"] > FORMAT:
            raise InputError(f"{file} was saved by a newer Windtunnel. Upgrade to read it.")
        return msgspec.convert(fields, kind)
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{file} is damaged. Delete {file.parent.parent} to run that seed again.") from None
