"""Carries out runs on this machine, a few at a time."""

import contextlib
import select
import subprocess
import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import IO

from windtunnel.diagnose.seeds.orders import Run
from windtunnel.diagnose.seeds.records import Order
from windtunnel.runtime.signals import uninterrupted


@dataclass(frozen=True)
class _Going:
    run: Run
    gpu: str | None
    keeper: subprocess.Popen[bytes]


def run_locally(
    runs: Iterable[Run], order_for: Callable[[Run, str | None], Order], *, jobs: int, gpus: list[str], lock: int
) -> Generator[Run, None, None]:
    """Yield each run as it ends. `runs` is drawn on only when a place is free, and closing this stops those going."""
    waiting = iter(runs)
    going: dict[IO[bytes], _Going] = {}
    try:
        while True:
            while len(going) < jobs and (run := next(waiting, None)):
                taken = [other.gpu for other in going.values()]
                gpu = min(gpus, key=taken.count, default=None)
                with uninterrupted():
                    run.folder.begin(order_for(run, gpu))
                    keeper = _start_keeper(run, lock)
                    assert keeper.stdout
                    going[keeper.stdout] = _Going(run, gpu, keeper)
            if not going:
                return
            for pipe in select.select(list(going), [], [])[0]:
                ended = going.pop(pipe)
                ended.keeper.communicate()
                yield ended.run
    finally:
        with uninterrupted(), contextlib.ExitStack() as waits:
            for other in going.values():
                assert other.keeper.stdin
                waits.enter_context(other.keeper)
                other.keeper.stdin.close()


def _start_keeper(run: Run, lock: int) -> subprocess.Popen[bytes]:
    """Its input closes when we stop or are killed, and its output when it has ended."""
    with run.folder.log.open("ab") as log:
        return subprocess.Popen(
            # Started in the user's directory, `-m` would let their `select.py` or `signal.py` hide Python's.
            [sys.executable, "-m", "windtunnel.diagnose.seeds.keeper", run.folder.path],
            cwd=run.folder.path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
