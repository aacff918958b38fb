"""One process's part in a run: what it is told, and what it writes for `windtunnel.diagnose.repro.records` to read."""

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import posix
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from ....core.scratch import Scratch
from .callers import NOWHERE, Caller, Place

Treatment = Literal["free", "pinned", "spared"]
"""`spared` is one line of a pinned source that is made to differ all the same, to see whether that line matters."""

_BATCH_RECORDS = 2000


class Probe:
    def __init__(self, settings: dict[str, Any], scratch: Scratch) -> None:
        self.settings = settings
        self.scratch = scratch
        self.folder = folder = Path(scratch.task)
        self.variant: int = settings["variant"]
        """Runs of different variants get different hash seeds, garbage and delays."""
        self.name: str | None = None
        """The same in every run. None while this process keeps no log."""
        self.count = 0
        """Records so far, which is the next one's index."""
        self.steps = 0
        self.has_unordered_loader = False
        self._pins = {tuple(pin) for pin in settings["pins"]}
        self._spared = {tuple(pin) for pin in settings["spared"]}
        self._met: dict[tuple[object, ...], Treatment] = {}
        self._draws: Counter[Place] = Counter()
        self._records: list[tuple[Any, ...]] = []
        # `posix` throughout, since the script's own use of `os` is being watched.
        self._notes = posix.open(folder / "notes", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._log = -1
        os.register_at_fork(after_in_child=self._fall_silent)

    def begin(self, name: str) -> None:
        """Start this process's log."""
        for number in itertools.count(1):
            self.name = name if number == 1 else f"{name}~{number}"
            try:
                self._log = posix.open(self.folder / f"{self.name}.log", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
                break
            except FileExistsError:
                continue

    def _fall_silent(self) -> None:
        self.name, self.steps = None, 0
        self._records.clear()
        self._met.clear()

    def record(self, entry: tuple[Any, ...]) -> int:
        """Append to the log, and return the entry's index."""
        self._records.append(entry)
        self.count += 1
        if len(self._records) >= _BATCH_RECORDS:
            self.flush()
        return self.count - 1

    def flush(self) -> None:
        records, self._records = self._records, []
        if records and self.name:
            self._write(self._log, pickle.dumps((self.count - len(records), records), protocol=4))

    def note(self, note: str, **fields: object) -> None:
        self._write(self._notes, json.dumps({"note": note, "process": self.name, **fields}).encode() + b"\n")

    def _write(self, descriptor: int, data: bytes) -> None:
        """Logs that stop short could agree. So a failure ends the run, and says so in a way that needs no room."""
        try:
            while data:
                data = data[posix.write(descriptor, data) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                posix.rename(self.folder / "notes", self.folder / f"errno.{error.errno}")
            posix._exit(1)

    def is_pinned(self, what: str) -> bool:
        """Whether the source is pinned as a whole, at every line."""
        return (what, *NOWHERE) in self._pins

    def meet(self, what: str, place: Place, through: str = "nothing") -> Treatment:
        """Note that the script uses a source at a line, and say what to do about it."""
        key = (what, *place)
        if key not in self._met:
            pinned = key in self._pins or self.is_pinned(what)
            self._met[key] = "spared" if key in self._spared else "pinned" if pinned else "free"
            self.note("sighting", what=what, file=place[0], line=place[1], through=through, index=self.count)
        return self._met[key]

    def global_seed(self, what: str) -> int | None:
        """What a global generator starts from. None leaves that to the operating system."""
        is_pinned = self.is_pinned(what)
        return 0 if is_pinned and self.settings["recipe"] else self._luck(is_pinned=is_pinned)

    def seed_for(self, what: str, caller: Caller, bits: int = 32) -> int | None:
        """The same for a generator that is made or reseeded without a seed."""
        luck = self._luck(is_pinned=self.meet(what, *caller) == "pinned")
        return None if luck is None else int.from_bytes(self._draw(luck, caller.place, bits // 8), "little")

    def fixed_bytes(self, place: Place, size: int) -> bytes:
        """What a pinned line gets in place of entropy."""
        return self._draw(self.settings["first_luck"], place, size)

    def _luck(self, *, is_pinned: bool) -> int | None:
        """The parent draws each run's entropy, so that it can give the same again. Pinned, it is the first run's."""
        luck: int = self.settings["first_luck" if is_pinned else "luck"]
        return luck if is_pinned or (self.name or "").partition("~")[0] == "main" else None

    def _draw(self, luck: int, place: Place, size: int) -> bytes:
        """New at each call and in each process."""
        self._draws[place] += 1
        return hashlib.shake_128(repr((luck, self.name, place, self._draws[place])).encode()).digest(size)
