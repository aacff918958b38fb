"""Watching the script's processes against the limits, through the keeper (`child/boot/keeper.py`)."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from windtunnel.runtime.host_memory import MemoryMeter
from windtunnel.runtime.notices import Notices, say_where_stopped
from windtunnel.runtime.stack import Stack, read_stack
from windtunnel.runtime.streams import Output, streams_for

Limit = Literal["time-limit", "memory-limit"]

_ENTER = Path(__file__).parents[1] / "child" / "boot" / "enter.py"
# A process fills a few GB a second at most, so it overshoots its limit by about 100 MB.
_POLL_SECONDS = 0.025
_FIND_PROCESSES_SECONDS = 0.2
_STACK_SECONDS = 0.5
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Limits:
    seconds: float | None = None
    host_memory_bytes: int | None = None
    """None is the default limit, which follows the memory that is available."""


class Supervisor:
    def __init__(self, order_file: Path, environment: Mapping[str, str], output: Output) -> None:
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_POLL_SECONDS)
        stdin, stdout, stderr = streams_for(output)
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _ENTER, "keeper", order_file],
                env={**environment, "WINDTUNNEL_LINE": str(theirs.fileno())},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._is_shown = output != "none"
        self._heard = b""
        self._processes: list[psutil.Process] = []

    def watch(self, seconds: float | None, meter: MemoryMeter, stack_file: Path) -> Limit | None:
        """Wait until the script ends or passes a limit, and say which limit. Its stack is then in the file."""
        notices = Notices(partial(self._ask_for_stack, stack_file), is_shown=self._is_shown)
        try:
            limit = self._wait(seconds, meter, notices)
        except KeyboardInterrupt:
            say_where_stopped(self._ask_for_stack(stack_file))
            raise
        if limit:
            # They would go on taking memory while we wait for the answer.
            _signal_all([each for each in self._processes if each.pid != self._leader()], signal.SIGSTOP)
            self._ask_for_stack(stack_file, keep=True)
        return limit

    def stop(self) -> int:
        """End every process of the script's, and return the return code of the first."""
        with contextlib.suppress(OSError):
            self._line.send(b"!")
        deadline = time.monotonic() + _STOP_SECONDS
        while not self._has_ended() and time.monotonic() < deadline:
            pass
        # The keeper may have been killed, and off Linux it cannot find a process that left the script's group.
        _signal_all(self._processes, signal.SIGKILL)
        numbers = self._heard.split()
        return int(numbers[1]) if len(numbers) > 1 else -signal.SIGKILL

    def dismiss_keeper(self) -> None:
        self._keeper.kill()
        self._keeper.wait()
        self._line.close()

    def _wait(self, seconds: float | None, meter: MemoryMeter, notices: Notices) -> Limit | None:
        started, search_due = time.monotonic(), 0.0
        while not self._has_ended():
            elapsed = time.monotonic() - started
            if elapsed >= search_due:
                with contextlib.suppress(psutil.Error):
                    self._processes = psutil.Process(self._keeper.pid).children(recursive=True)
                search_due = elapsed + _FIND_PROCESSES_SECONDS
            if meter.is_over_limit(self._processes):
                return "memory-limit"
            if seconds is not None and elapsed > seconds:
                return "time-limit"
            notices.look(elapsed, self._processes)
        return None

    def _has_ended(self) -> bool:
        """Waits a moment for the keeper's next line."""
        if self._heard.count(b"\n") < 2:
            try:
                received = self._line.recv(64)
            except TimeoutError:
                return False
            except ConnectionError:
                return True
            self._heard += received
            if not received:
                return True
        return self._heard.count(b"\n") >= 2

    def _leader(self) -> int | None:
        return int(self._heard.split()[0]) if self._heard else None

    def _ask_for_stack(self, file: Path, *, keep: bool = False) -> Stack:
        """Empty where the script has not begun, has ended, or does not answer."""
        if not file.exists() or (leader := self._leader()) is None:
            return []
        with contextlib.suppress(OSError):
            os.kill(leader, signal.SIGURG)
            deadline, before, size = time.monotonic() + _STACK_SECONDS, -1, 0
            while time.monotonic() < deadline and not 0 < size == before:
                time.sleep(0.01)
                before, size = size, file.stat().st_size
        stack = read_stack(file)
        if not keep:
            os.truncate(file, 0)
        return stack


def _signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    """But for those that clear the others' shared memory away once they are gone, and then end by themselves."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if "multiprocessing.resource_tracker" not in command and "torch_shm_manager" not in command:
                process.send_signal(number)
