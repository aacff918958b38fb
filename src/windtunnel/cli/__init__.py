"""The entry point, and the one place where a failure becomes a message and an exit status."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

import typer

from windtunnel.cli.answer import Invocation, invocation
from windtunnel.cli.app import program_for, read_command_line
from windtunnel.core.errors import InputError, NoVerdictError
from windtunnel.core.results.common import Report, Status
from windtunnel.render.json import error_as_json
from windtunnel.render.terminal import place, print_error, writing_to


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _invoke(words)
    except (KeyboardInterrupt, typer.Abort):
        status = Status.INTERRUPTED
    except InputError as error:
        return _fail(words, str(error), Status.UNUSABLE_INPUT)
    except NoVerdictError as error:
        return _fail(words, str(error), Status.NO_VERDICT, error.file, error.line)
    except Exception as error:
        return _fail(words, _describe_our_fault(error), Status.OUR_FAULT)
    if status == Status.INTERRUPTED:
        return _fail(words, "Interrupted.", Status.INTERRUPTED)
    return int(status or 0)


def call(words: list[str]) -> Report:
    """Run one command line and return its result. Errors are raised."""
    results: list[Report] = []
    if _invoke(words, results) == Status.INTERRUPTED:
        raise KeyboardInterrupt
    if not results:
        raise InputError("These options print something and give no result. Use them on the command line.")
    return results[0]


def _invoke(words: list[str], results: list[Report] | None = None) -> int | None:
    token = invocation.set(Invocation(read_command_line(words), results))
    try:
        status: int | None = program_for(words).main(words, prog_name="windtunnel", standalone_mode=False)
    except Exception as error:
        # A usage error is known by its method: its class lives in Click or in Typer, by Typer's version.
        if hasattr(error, "format_message"):
            message = error.format_message()
            raise InputError(f"{message}{'' if message.endswith(('.', '?')) else '.'} See --help.") from None
        raise
    finally:
        invocation.reset(token)
    return status


def _describe_our_fault(error: Exception) -> str:
    if os.environ.get("WINDTUNNEL_DEBUG"):
        traceback.print_exception(error)
    return (
        f"Windtunnel itself failed: {type(error).__name__}: {error}. "
        "Please report this, with the traceback that WINDTUNNEL_DEBUG=1 prints."
    )


def _fail(words: list[str], message: str, status: Status, file: str | None = None, line: int | None = None) -> int:
    # The failure may be that the command cannot be imported, or that standard output cannot be written.
    with contextlib.suppress(ImportError, InputError), writing_to(sys.stdout):
        if (typed := read_command_line(words)).has("--json"):
            print(error_as_json(typed.command or None, message, status, file, line))
    print_error(f"{place(file, line)}: {message}" if file else message)
    return int(status)
