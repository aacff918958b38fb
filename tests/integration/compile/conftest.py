from pathlib import Path

import pytest

from windtunnel.core.hardware import find_gpu
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.notes import Compilation
from windtunnel.rehearsal.attempt import Setup
from windtunnel.rehearsal.rehearse import observe
from windtunnel.runtime import Job, find_interpreter


class Run:
    """The trace of a script in `scripts`, read by the function that each entry came from."""

    def __init__(self, name, gpu="a100-40gb", **options):
        self.path = Path(__file__).parent / "scripts" / name
        job = Job(self.path, None, ())
        self.rehearsed = observe(
            Setup(job, find_gpu(gpu), find_interpreter(None, oldest_torch="2.10"), steps="all", **options), "stderr"
        )
        self.entries = self.rehearsed.seen.trace

    def all(self, kind, function):
        def is_inside(entry):
            stack = entry.stack if kind is Compilation else entry.context.stack
            return stack and any(frame.is_users and frame.function == function for frame in stack.outwards())

        return [entry for entry in self.entries if type(entry) is kind and is_inside(entry)]

    def launches(self, function, phase=None):
        return [each for each in self.all(Launch, function) if phase in (None, each.context.phase)]

    def names(self, function, phase=None):
        return [each.kernel.name for each in self.launches(function, phase)]

    def notes(self, function):
        return {note.outcome: note[1:3] for note in self.all(Compilation, function) if note.outcome != "compiled"}

    def text_of(self, launch):
        return self.path.read_text().splitlines()[launch.context.source()[1] - 1].strip()


@pytest.fixture(scope="session")
def run():
    return Run
