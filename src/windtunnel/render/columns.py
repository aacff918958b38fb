"""Tables of figures and lines of commands, which a narrow terminal must neither cut nor fold."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace
from rich.console import Console

from windtunnel.core.results.common import Finding
from windtunnel.render.terminal import plain, print_findings

_FIX_INDENT = 8


def print_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], gap: int = 2) -> None:
    """Columns that do not fit go on in a block below. The first, and a heading after `<`, is set flush left."""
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
        console.print(plain("\n" * bool(position) + heading, "bold"), soft_wrap=True)
        console.print(plain("\n".join(lines)), soft_wrap=True)


def print_commands(console: Console, commands: Iterable[str], indent: int = 2) -> None:
    for command in commands:
        console.print(plain(" " * indent + command, "cyan"), soft_wrap=True)


def print_with_commands(console: Console, finding: Finding) -> None:
    """A finding whose fix is one line of advice, and then commands."""
    advice, *commands = (finding.fix or "").split("\n")
    console.print()
    print_findings(console, [replace(finding, fix=advice)])
    print_commands(console, commands, _FIX_INDENT)
