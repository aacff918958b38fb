"""Following the script to its end, however it gets there, and telling of its errors."""

import atexit
import contextlib
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from ..core.trace.shared import Frame
from .frames import is_ours, is_users, link_frames
from .patches import Function, wrap

_LONGEST_MESSAGE = 2000


class Survived(NamedTuple):
    """An error that ended only a thread, or that the script caught and printed. The error itself would keep tensors."""

    message: str
    stack: Frame | None


class Ends(Protocol):
    """What a task does at each kind of end."""

    def succeed(self, survived: Survived | None) -> NoReturn:
        """`survived` is the last such error."""

    def fail(self, error: BaseException) -> NoReturn: ...

    def give_up(self, reason: str) -> NoReturn: ...

    def has_begun(self) -> bool:
        """Whether the script has done any of the work that the task is there to see."""


def follow(run_script: Callable[[], None], ends: Ends) -> None:
    """Returns, or raises, only in a forked process, which ends as it would without us."""
    pid = os.getpid()
    survived: list[Survived] = []

    def succeed() -> NoReturn:
        ends.succeed(survived[-1] if survived else None)

    def exit_at_once(original: Function, status: int) -> None:
        """Scripts call this last, so as not to wait for a library's threads. A daemon's parent calls it first."""
        if os.getpid() == pid and ends.has_begun():
            if status:
                ends.fail(SystemExit(status))
            succeed()
        original(status)

    def replace_process(original: Function, path: Any, words: Any, *environment: Any) -> None:
        if os.getpid() == pid:
            ends.give_up(
                f"It replaces itself with `{shlex.join(map(os.fsdecode, words))}`, which cannot be followed. Name the "
                "script that this runs. If it only restarts to set a variable, set that beforehand."
            )
        original(path, words, *environment)

    wrap(os, "_exit", exit_at_once)
    wrap(os, "execv", replace_process)
    wrap(os, "execve", replace_process)
    _watch_survived_errors(survived)
    try:
        run_script()
    except BaseException as error:
        if os.getpid() != pid:
            raise
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            ends.fail(error)
    if os.getpid() == pid:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        succeed()


def _watch_survived_errors(survived: list[Survived]) -> None:
    def note(error: BaseException | None) -> None:
        # A full card has its own record, which tells whether the script recovered.
        if error and not isinstance(error, SystemExit) and not stems_from_full_card(error):
            survived[:] = [Survived(describe(error), stack_of(error))]

    def in_thread(original: Function, failure: Any) -> None:
        note(failure.exc_value)
        original(failure)

    def printed(original: Function, *args: Any, **options: Any) -> Any:
        _, error, trace = sys.exc_info()
        if trace and is_users(trace.tb_frame.f_code.co_filename):
            note(error)
        return original(*args, **options)

    wrap(threading, "excepthook", in_thread)
    wrap(traceback, "print_exception", printed)  # Behind `print_exc` and `logging.exception`.
    wrap(traceback, "format_exc", printed)


def stems_from_full_card(error: BaseException | None) -> bool:
    while error and type(error).__name__ != "OutOfMemoryError":
        error = error.__cause__ or error.__context__
    return error is not None


def behind_exit(error: BaseException) -> BaseException:
    """Hydra, Click and many scripts catch an error, print it and exit. That error says more than their status."""
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.__context__:
        return error.__context__
    return error


def describe(error: BaseException) -> str:
    error = behind_exit(error)
    if isinstance(error, SystemExit):
        return f"it exited with status {error.code}" if isinstance(error.code, int) else f"it exited: {error.code}"
    with contextlib.suppress(Exception):  # Its __str__ is the script's own.
        if text := str(error):
            return f"{type(error).__name__}: {text[:_LONGEST_MESSAGE]}{'...' * (len(text) > _LONGEST_MESSAGE)}"
    return type(error).__name__


def stack_of(error: BaseException) -> Frame | None:
    """None where it never passed through the user's own code."""
    for each in (behind_exit(error), error):
        stack = link_frames([(frame.f_code, line) for frame, line in traceback.walk_tb(each.__traceback__)])
        if stack and stack.users().is_users:
            return stack
    return None


def print_traceback(error: BaseException) -> None:
    """As Python would, without our frames."""
    if isinstance(error, SystemExit):
        return
    report: traceback.TracebackException | None
    whole = report = traceback.TracebackException.from_exception(error)
    while report:
        report.stack[:] = [frame for frame in report.stack if not is_ours(frame.filename)]
        report = report.__cause__ or report.__context__
    with contextlib.suppress(Exception):  # The script may have closed the stream, or its reader have gone.
        sys.stderr.write("".join(whole.format()))
