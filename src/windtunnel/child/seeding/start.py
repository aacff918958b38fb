"""Sets up one Python process of a run, from the variables that `seeds.orders` gives it."""

import os
import sys
import zlib
from types import ModuleType
from typing import Any

from ...core.scratch import Scratch
from ..ending import is_outermost_python
from ..imports import when_imported
from .files import FileWatcher
from .generators import Generators
from .notes import Notes


def start(_settings: dict[str, Any], scratch: Scratch) -> None:
    seeding, seed = os.environ["WINDTUNNEL_SEEDING"], int(os.environ["WINDTUNNEL_SEED"])
    folder = os.path.dirname(os.environ["WINDTUNNEL_RUN_DIR"])  # Laid out by `seeds.records.RunFolder`.
    is_outermost = is_outermost_python()
    notes = Notes(os.path.join(folder, "records", "notes.jsonl"))
    FileWatcher(notes, os.environ["WINDTUNNEL_STARTED_IN"], study=os.path.dirname(os.path.dirname(folder))).install()
    generators = Generators(notes, shift=seed if seeding == "override" else 0)
    generators.watch()
    if seeding == "placeholder":
        return
    # Processes that would have drawn different numbers must still do so: on one seed, ranks would drop out the same
    # units and workers make the same augmentations.
    if not is_outermost and "RANK" in os.environ:
        generators.seed(_derive(seed, os.environ["RANK"]))
    elif not any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        number = _count_process(scratch)
        generators.seed(_derive(seed, f"process {number}") if number else seed)
    when_imported("multiprocessing.spawn", lambda spawn: _seed_when_spawned(spawn, generators, seed))


def _count_process(scratch: Scratch) -> int:
    """How many Pythons the run has started before this one. A script that replaces itself by `exec` stays the same."""
    with open(os.path.join(scratch.task, "pids"), "a+") as file:
        file.write(f"{os.getpid()}\n")
        file.seek(0)
        return file.read().split().index(str(os.getpid()))


def _seed_when_spawned(spawn: ModuleType, generators: Generators, seed: int) -> None:
    prepare = spawn.prepare

    # This is where a spawned process learns its name, and then imports the script.
    def seed_and_prepare(data: dict[str, Any]) -> None:
        generators.seed(_derive(seed, f"{os.environ.get('RANK')} {data.get('name')}"))
        prepare(data)

    vars(spawn)["prepare"] = seed_and_prepare


def _derive(seed: int, process_name: str) -> int:
    return zlib.crc32(f"{seed} {process_name}".encode(errors="replace"))
