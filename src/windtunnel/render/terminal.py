"""What the terminal reports share."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from msgspec.structs import replace
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from windtunnel.core.errors import InputError
from windtunnel.core.paths import place
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import Fix
from windtunnel.core.units.money import format_money
from windtunnel.core.units.numbers import format_bytes, format_seconds, seconds_in_unit

_MIN_SHARE, _MIN_BYTES = 0.005, 1 << 20


def describe_gain(gain: Gain) -> str | None:
    """A finding's gain in words. None where nothing is known of it."""
    if gain.step_share is None and gain.memory_bytes is None and gain.cost_share is None:
        return None
    parts = [*_time_and_money(gain)]
    if gain.memory_bytes and abs(gain.memory_bytes) >= _MIN_BYTES:
        parts.append(f"{format_bytes(abs(gain.memory_bytes))} {'less' if gain.memory_bytes > 0 else 'more'} memory")
    check = f"; check with --try {gain.change}" if gain.change and parts else ""
    return f"{', '.join(parts) or 'next to nothing'} ({'rehearsed' if gain.is_rehearsed else f'estimate{check}'})"


def _time_and_money(gain: Gain) -> list[str]:
    parts = []
    if gain.step_share and gain.step_seconds and abs(gain.step_share) >= _MIN_SHARE:
        seconds = format_seconds(abs(gain.step_seconds))
        parts.append(f"{abs(gain.step_share):.0%} {'less' if gain.step_share > 0 else 'more'} time ({seconds} a step)")
    elif gain.cost_share and gain.step_share is None:
        parts.append(f"{gain.cost_share:.0%} of the cost")
    if parts and gain.currency and (gain.total_cost or 0) >= 0.01:
        parts.append(f"{format_money(gain.total_cost or 0, gain.currency, 2)} in all")
    elif parts and gain.currency and (gain.cost_per_thousand_steps or 0) >= 0.01:
        parts.append(f"{format_money(gain.cost_per_thousand_steps or 0, gain.currency, 2)} per 1,000 steps")
    return parts


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def rough_time(seconds: float) -> str:
    return " ".join(_number_and_unit(seconds))


def time_range(seconds: tuple[float, float]) -> str:
    """A range of times, with the unit once where both ends share it."""
    (low, low_unit), (high, unit) = map(_number_and_unit, seconds)
    if (low, low_unit) == (high, unit):
        return f"{high} {unit}"
    return f"{low} to {high} {unit}" if low_unit == unit else f"{low} {low_unit} to {high} {unit}"


def money_range(amounts: tuple[float, float], currency: str) -> str:
    return " to ".join(dict.fromkeys(format_money(each, currency, 2) for each in amounts))


def _number_and_unit(seconds: float) -> tuple[str, str]:
    # Rounded before the unit is chosen where the units are decimal, so that 999 ms becomes 1.0 s.
    value, unit = seconds_in_unit(two_digits(seconds) if seconds < 100 else seconds)
    value = two_digits(value)
    return f"{value:,.{int(value < 10)}f}", unit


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
    """Guards writes to a stream. A reader that stops early, as `head` does, is no error, but a full disk is."""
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
    """Prints the commands that could come next. None is wrapped, so that each can be pasted."""
    if steps:
        console.print()
    for position, step in enumerate(steps):
        label = Text("Next".ljust(len(_NEXT_INDENT)), "bold") if position == 0 else Text(_NEXT_INDENT)
        console.print(label + plain(f"{step.purpose}:"), soft_wrap=True)
        console.print(plain(f"{_NEXT_INDENT}  windtunnel {shlex.join(step.words)}", "cyan"), soft_wrap=True)


_FIX_INDENT = 8


def print_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], gap: int = 2) -> None:
    """Prints a table, in more blocks if it is too wide. The first column, and one headed `<`, is set flush left."""
    columns: list[list[str]] = []
    for heading, *cells in zip(headings, *rows, strict=True):
        justify = str.ljust if heading.startswith("<") or not columns else str.rjust
        cells = [heading.removeprefix("<"), *cells]
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    first, *others = columns
    blocks = [first]
    for column in others:
        if blocks[-1] != first and len(blocks[-1][0]) + gap + len(column[0]) > console.width:
            blocks.append(first)
        blocks[-1] = [line + " " * gap + cell for line, cell in zip(blocks[-1], column, strict=True)]
    for position, (heading, *lines) in enumerate(blocks):
        console.print(plain(f"\n{heading}" if position else heading, "bold"), soft_wrap=True)
        console.print(plain("\n".join(lines)), soft_wrap=True)


def print_commands(console: Console, commands: Iterable[str], indent: int = 2) -> None:
    for line in "\n".join(commands).splitlines():
        console.print(plain(" " * indent + line, "cyan"), soft_wrap=True)


def print_with_commands(console: Console, finding: Finding) -> None:
    """A finding, with the commands and code of its fix on lines that are never wrapped."""
    fix = finding.fix or Fix()
    console.print()
    print_findings(console, [replace(finding, fix=Fix(fix.text))])
    print_commands(console, [fix.to_paste], _FIX_INDENT)
