"""What the user is told while the script runs. It is logged, which reaches standard error unless a caller objects."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence

import psutil

from windtunnel.core.units.numbers import format_seconds
from windtunnel.runtime.stack import Stack, users_place

_LOOK_SECONDS = 10.0
_IDLE_SHARE_OF_A_CORE = 0.02
_FIRST_REMINDER_SECONDS = 30.0


class Notices:
    """Tells a hung script from a slow one, by the processor time that its processes use."""

    def __init__(self, ask_for_stack: Callable[[], Stack], *, is_shown: bool) -> None:
        """A run whose output is not shown has its caller's spinner, and needs no reminder."""
        self._ask_for_stack = ask_for_stack
        self._look_due = _LOOK_SECONDS
        self._reminder_due = _FIRST_REMINDER_SECONDS if is_shown and os.isatty(2) else float("inf")
        self._used_seconds = 0.0
        self._was_idle = False
        self._named: set[str] = set()

    def look(self, seconds: float, processes: Sequence[psutil.Process]) -> None:
        """`seconds` is the time since the script started."""
        if seconds < self._look_due:
            return
        self._look_due = seconds + _LOOK_SECONDS
        before, self._used_seconds = self._used_seconds, sum(map(_processor_seconds, processes))
        is_idle = abs(self._used_seconds - before) < _IDLE_SHARE_OF_A_CORE * _LOOK_SECONDS
        # Only an idle script is asked where it is: faulthandler can crash on a stack that changes as it reads.
        if is_idle and not self._was_idle and (where := _describe(self._ask_for_stack())) not in self._named:
            self._named.add(where)
            say(f"The script has been waiting for over {_LOOK_SECONDS:g} s{where}. Ctrl-C stops it.")
        elif not is_idle and seconds >= self._reminder_due:
            self._reminder_due = 2 * seconds
            say(f"The script is still at work after {format_seconds(seconds)}. Ctrl-C stops it, and says where it is.")
        self._was_idle = is_idle


def say_where_stopped(stack: Stack) -> None:
    if stack:
        say(f"The script was stopped{_describe(stack)}.")


def _describe(stack: Stack) -> str:
    if not stack:
        return ""
    file, line = users_place(stack)
    inner_file, inner_line, function = stack[0]
    where = f" at {file.removeprefix(os.getcwd() + os.sep)}:{line}" if file else ""
    if (inner_file, inner_line) == (file, line):
        return where
    return f"{where}{',' * bool(where)} in {function} of {os.path.basename(inner_file)}"


def _processor_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0.0


def say(message: str) -> None:
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
    logging.getLogger("windtunnel").warning("windtunnel: %s", shown)
