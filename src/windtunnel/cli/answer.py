"""How a command hands over its result."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, NoReturn, TypeVar

import typer
from rich.console import Console

from windtunnel.cli.command_line import CommandLine
from windtunnel.core.errors import InputError
from windtunnel.core.results.common import Report, Status
from windtunnel.render.json import report_as_json
from windtunnel.render.terminal import make_console, print_error, writing_to

R = TypeVar("R", bound=Report)

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the report.")]


@dataclass(frozen=True)
class Invocation:
    line: CommandLine
    results: list[Report] | None = None
    """Where a command that Python has called leaves its result, instead of printing it."""


invocation: ContextVar[Invocation] = ContextVar("invocation")


def answer(
    command: str,
    report: R,
    show: Callable[[Console, R], None],
    *,
    as_json: bool,
    files: Sequence[Callable[[], None]] = (),
) -> NoReturn:
    """Write the files, print the report, and exit with the status that it earns.

    The report may have taken minutes, so it is printed even where a file cannot be written.
    """
    failure = " ".join(filter(None, map(_failure_of, files))) or None
    if (results := invocation.get().results) is not None:
        if failure:
            raise InputError(failure)
        results.append(report)
        raise typer.Exit(report.status)
    with writing_to(sys.stdout):
        if as_json:
            print(report_as_json(command, report, failure))
        else:
            show(make_console(), report)
    if failure:
        print_error(failure)
    raise typer.Exit(Status.UNUSABLE_INPUT if failure else report.status)


def _failure_of(write: Callable[[], None]) -> str | None:
    try:
        write()
    except InputError as error:
        return str(error)
    return None
