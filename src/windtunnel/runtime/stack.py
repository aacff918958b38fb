"""Where the script was, from the stacks that faulthandler wrote."""

import re
from pathlib import Path

from windtunnel.core.paths import is_library

Stack = list[tuple[str, int, str]]
"""File, line and function, innermost first."""

_THREAD = re.compile(r"^(?=(?:Current thread|Thread|Stack) .*most recent call first\):$)", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_OURS = f"{Path(__file__).parents[1]}/"


def read_stack(file: Path) -> Stack:
    """Of the thread that crashed, or else the main one. Where that is outside the user's code, of one that is in it."""
    text = file.read_text(errors="replace") if file.exists() else ""
    threads = _THREAD.split(text)[:0:-1]  # The main thread is written last.
    if "Fatal Python error" in text:
        threads.sort(key=lambda thread: not thread.startswith("Current"))
    return max(map(_frames_of, threads), key=lambda stack: users_place(stack)[0] is not None, default=[])


def read_crash(file: Path) -> str | None:
    """The name of the signal that a Python crashed with."""
    text = file.read_text(errors="replace") if file.exists() else ""
    return next((name for words, name in _CRASHES.items() if f"Fatal Python error: {words}" in text), None)


def users_place(stack: Stack) -> tuple[str | None, int | None]:
    """The innermost file and line that are the user's own."""
    return next(
        ((file, line) for file, line, _ in stack if not file.startswith("<") and not is_library(file)), (None, None)
    )


def _frames_of(thread: str) -> Stack:
    frames = [(_unescape(path), int(line), _unescape(function)) for path, line, function in _FRAME.findall(thread)]
    return [frame for frame in frames if not frame[0].startswith(_OURS)]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[1] or code[2] or code[3], 16)), text)
