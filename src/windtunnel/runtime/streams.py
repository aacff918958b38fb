"""The standard streams that the script is lent, and putting them back as they were."""

import contextlib
import logging
import os
import stat
from collections.abc import Iterator
from typing import Literal

Output = Literal["stdout", "stderr", "none", "file"]
"""Where the script's standard output goes. "none" and "file" take its standard error too."""

_SHOW_CURSOR = b"\x1b[?25h"


def say(message: str) -> None:
    """Tell the user, while the script runs. It is logged, which reaches standard error unless a caller objects."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
    logging.getLogger("windtunnel").warning("windtunnel: %s", shown)


def lends_input(output: Output) -> bool:
    """Nobody is waited for who cannot see the question. Runs that are compared must all get the same input."""
    if output == "file":
        return stat.S_ISREG(os.fstat(0).st_mode)
    return output != "none" or not os.isatty(0)


@contextlib.contextmanager
def lent_streams(output: Output) -> Iterator[None]:
    """A command may run the script again, and a script that we stop cannot tidy the terminal itself."""
    import termios  # Late, since Windows has none and the light commands import this package.

    _fill_closed_streams()
    is_shown = output in ("stdout", "stderr")
    with contextlib.ExitStack() as put_back:
        if os.isatty(0) and is_shown and _is_in_foreground(0):
            put_back.callback(_set_modes, termios.tcgetattr(0))
        elif not os.isatty(0):
            with contextlib.suppress(OSError):  # A pipe cannot be rewound.
                put_back.callback(os.lseek, 0, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
        if is_shown:
            put_back.callback(_show_cursor)
        yield


def _fill_closed_streams() -> None:
    """Or the next file to be opened would become one, and take the script's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _is_in_foreground(terminal: int) -> bool:
    """A background job that sets the terminal's modes is suspended."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(terminal) == os.getpgrp()
    return False


def _set_modes(modes: list[object]) -> None:
    import termios

    with contextlib.suppress(termios.error):  # The terminal was closed.
        if _is_in_foreground(0):
            termios.tcsetattr(0, termios.TCSANOW, modes)  # type: ignore[arg-type]


def _show_cursor() -> None:
    """Progress bars hide it."""
    if os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb":
        with contextlib.suppress(OSError):
            os.write(2, _SHOW_CURSOR)
