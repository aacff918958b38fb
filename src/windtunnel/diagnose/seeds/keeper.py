"""The process that carries out one order, here or on a cluster's node.

It records the ending itself, so a run that has finished is never lost with the command that started it. A run that
it was told to stop gets no ending, whatever its exit status: Lightning, for one, exits with 0 when it is terminated.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from windtunnel.diagnose.seeds.metric_files import MetricFiles
from windtunnel.diagnose.seeds.records import Ending, Order, RunFolder

GRACE_SECONDS = 5
_LONGEST_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_COULD_NOT_START = 127


class _Watch:
    """Waits, and meanwhile looks out for an order to stop and for a full disk."""

    def __init__(self, folder: Path, lifeline: int | None) -> None:
        self.must_stop = self.disk_was_full = False
        self._folder = folder
        self._lifelines = [] if lifeline is None else [lifeline]
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "must_stop", True))

    def until(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Whether it was done in time."""
        pause, deadline = 0.002, time.monotonic() + seconds
        while not is_done():
            if self.must_stop or time.monotonic() > deadline:
                return False
            if select.select(self._lifelines, [], [], pause)[0]:
                self.must_stop = True
            pause = min(pause * 1.1, _LONGEST_POLL_SECONDS)
            with contextlib.suppress(OSError):  # `logging` drops the lines that it cannot write, and goes on.
                room = os.statvfs(self._folder)
                self.disk_was_full |= room.f_blocks > 0 and room.f_bavail == 0
        return True


def keep(path: str, lifeline: int | None = None) -> None:
    """Run the order in a folder. `lifeline` is a pipe that closes when the run must stop."""
    folder = RunFolder(Path(path))
    order = folder.order()
    assert order is not None
    watch, metric_files = _Watch(folder.path, lifeline), MetricFiles(order.metric_file)
    with folder.log.open("ab", buffering=0) as log:
        if (ending := _run(order, log, watch)) is None:
            return
        try:
            begun_anew = {note.name for note in folder.notes() if note.kind == "write"}
            ending.metric_files.extend(metric_files.keep(folder.kept, begun_anew))
        except OSError as error:
            with contextlib.suppress(OSError):
                log.write(os.fsencode(f"windtunnel: could not keep the metric file: {error}\n"))
        os.fsync(log.fileno())
    folder.end(ending)


def _run(order: Order, log: IO[bytes], watch: _Watch) -> Ending | None:
    """None if the script was told to stop. No process of it is left either way."""
    started, clock = time.time(), time.monotonic()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans then come to us, even those that left the session, as ranks do.
    try:
        script = subprocess.Popen(
            order.command,
            cwd=order.directory,
            env={**os.environ, "PWD": order.directory, **order.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        log.write(os.fsencode(f"windtunnel: could not start the script: {error}\n"))
        return Ending(returncode=_COULD_NOT_START, started=started, seconds=0)
    has_ended = watch.until(lambda: script.poll() is not None, order.time_limit_seconds or math.inf)
    seconds = time.monotonic() - clock
    # Slurm signals the script and us at once, so after a signal even a script that has ended may have been cut short.
    was_stopped, ended_well = watch.must_stop, has_ended and script.returncode == 0
    if ended_well:
        watch.until(_has_no_children, order.linger_seconds)
    left = _remove(script)
    if was_stopped:
        return None
    return Ending(
        returncode=script.returncode if has_ended else -signal.SIGTERM,
        started=started,
        seconds=seconds,
        ran_out_of_time=not has_ended,
        left_running=left if ended_well else [],
        disk_was_full=watch.disk_was_full,
    )


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _has_no_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def _remove(script: subprocess.Popen[bytes]) -> list[str]:
    """End the script and its workers, which would hold on to the GPU. Returns the names of those that were left."""
    if script.poll() is None:
        script.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            script.wait(GRACE_SECONDS)
        script.kill()
        script.wait()
    names, deadline = set(), time.monotonic() + GRACE_SECONDS
    while not _has_no_children() and time.monotonic() < deadline:
        import psutil  # Late: most runs leave nothing, and each has a keeper to start.

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                names.add(process.name())
                process.kill()
        time.sleep(0.01)
    with contextlib.suppress(OSError):  # Off Linux, orphans do not come to us.
        os.killpg(script.pid, signal.SIGKILL)
    return sorted(names)


if __name__ == "__main__":
    keep(sys.argv[1], sys.stdin.fileno())
