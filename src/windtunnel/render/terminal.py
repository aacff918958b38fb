"""What the terminal reports share."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from windtunnel.core.errors import InputError
from windtunnel.core.results.common import Finding
from windtunnel.render.gain import describe_gain

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_NEXT_INDENT = " " * 9
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Console(Console):
    def _render_buffer(self, buffer: Iterable[Segment]) -> str:
        """Without the spaces that pad a table to the terminal's width, which wrap in a narrower pager or a log."""
        return re.sub(r" +(?=(\x1b\[0m)?\n)", "", super()._render_buffer(buffer))

    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here means a bad verdict."""
        self.quiet = True
        _discard(self.file)


def make_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, so brackets and colons in users' text stay as they are."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def writing_to(stream: IO[str] | None) -> Iterator[None]:
    """A reader that stops early, as `head` does, leaves the exit status alone. A full disk is an error."""
    try:
        yield
        if stream is not None:
            stream.flush()
    except OSError as error:
        _discard(stream)
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"Cannot write the report: {error.strerror or error}.") from error


def _discard(stream: IO[str] | None) -> None:
    """What is still buffered would fail again as Python exits, and change the status."""
    with contextlib.suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())  # type: ignore[union-attr]


def print_error(message: str) -> None:
    with contextlib.suppress(InputError), writing_to(sys.stderr):
        make_console(stderr=True).print(plain(f"windtunnel: {message}"), soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Text from outside, with control characters shown instead of obeyed."""
    return Text(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text), style=style)


def place(file: str | None, line: int | None) -> str:
    """`file:line`, relative to the working directory where the file lies under it."""
    if file is None:
        return ""
    shown = file.removeprefix(os.getcwd() + os.sep)
    return shown if line is None else f"{shown}:{line}"


def labelled(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Labels on the left, and text that wraps beside them."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(label, text if isinstance(text, Text) else plain(text))
    return grid


def under(label: str, texts: Iterable[str | Text]) -> list[tuple[str, str | Text]]:
    """Rows for `labelled`, of which only the first has the label."""
    return [("" if number else label, text) for number, text in enumerate(texts)]


def figures_table() -> Table:
    """A figure on the right of its column, then what it is of."""
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", width=10, no_wrap=True)
    table.add_column(overflow="fold")
    return table


def print_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        grid = Table.grid(padding=(0, 1))
        grid.add_column(width=7)
        grid.add_column(overflow="fold")
        heading = f"{finding.code}  {place(finding.file, finding.line)}".rstrip()
        grid.add_row(Text(finding.severity, _SEVERITY_STYLES[finding.severity]), plain(heading, "bold"))
        grid.add_row("", plain(finding.message))
        if finding.fix:
            grid.add_row(Text("    fix", "green"), plain(finding.fix))
        if gain := finding.gain and describe_gain(finding.gain):
            grid.add_row(Text("   gain", "green"), plain(gain))
        console.print(grid)


class NextStep(NamedTuple):
    purpose: str
    """Such as "To find the largest batch"."""
    words: Sequence[str]
    """What follows `windtunnel`, not yet quoted. A word in capitals stands for something that only the user knows."""


def print_next(console: Console, steps: Sequence[NextStep]) -> None:
    """A command is never wrapped, so that it can be pasted."""
    if steps:
        console.print()
    for position, step in enumerate(steps):
        label = Text("Next".ljust(len(_NEXT_INDENT)), "bold") if position == 0 else Text(_NEXT_INDENT)
        console.print(label + plain(f"{step.purpose}:"), soft_wrap=True)
        console.print(plain(f"{_NEXT_INDENT}  windtunnel {shlex.join(step.words)}", "cyan"), soft_wrap=True)
