"""The standard streams that the script is lent, and putting them back as they were."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from typing import Literal

Output = Literal["stdout", "stderr", "none"]
"""Where the script's standard output goes. With "none" its standard error is dropped too."""

_SHOW_CURSOR = b"\x1b[?25h"


def streams_for(output: Output) -> tuple[int | None, int | None, int | None]:
    """Standard input, output and error, as `subprocess` takes them."""
    if output == "none":
        # Nobody would see a question, so nobody is waited for.
        return subprocess.DEVNULL if os.isatty(0) else None, subprocess.DEVNULL, subprocess.DEVNULL
    return None, 2 if output == "stderr" else None, None


@contextlib.contextmanager
def lent_streams(output: Output) -> Iterator[None]:
    """A command may run the script again, and a script that we stop cannot tidy the terminal itself."""
    import termios  # Late, since Windows has none and the light commands import this package.

    _fill_closed_streams()
    with contextlib.ExitStack() as put_back:
        if os.isatty(0) and output != "none" and _is_in_foreground(0):
            put_back.callback(_set_modes, termios.tcgetattr(0))
        elif not os.isatty(0):
            with contextlib.suppress(OSError):  # A pipe cannot be rewound.
                put_back.callback(os.lseek, 0, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
        if output != "none":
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
