"""The options of every command that runs a script."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.core.errors import InputError
from windtunnel.core.units.numbers import parse_bytes, parse_seconds
from windtunnel.runtime import Job, Limits, make_job

SETTINGS = {"allow_interspersed_args": False}
"""For Click: all that follows the script or the module is the script's."""

ScriptWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="SCRIPT [ARGS]...", help="The script, then its own arguments.", show_default=False),
]
# A flag, so that the module's name ends our options as a script's does. `make_job` takes it as it comes.
ModuleOption = Annotated[
    bool | None, typer.Option("-m", help="SCRIPT is a module, as in `python -m`.", show_default=False)
]
PythonOption = Annotated[
    Path | None,
    typer.Option(
        "--python", metavar="PATH", help="The interpreter or environment to run it in. Default: `python` on the PATH."
    ),
]
AllowWriteOption = Annotated[
    list[Path] | None,
    typer.Option("--allow-write", metavar="PATH", help="Let the script really write under this path. May be repeated."),
]
TimeLimitOption = Annotated[
    str | None, typer.Option("--time-limit", metavar="TIME", help="Stop the script after this long, such as 10m.")
]
HostMemoryOption = Annotated[
    str | None,
    typer.Option(
        "--host-memory",
        metavar="SIZE",
        help="Stop the script above this much RAM, such as 8GiB. Default: 80% of what is available.",
    ),
]


def make_limits(time_limit: str | None, host_memory: str | None) -> Limits:
    seconds = None if time_limit is None else parse_seconds(time_limit)
    size = None if host_memory is None else parse_bytes(host_memory)
    for option, value in (("--time-limit", seconds), ("--host-memory", size)):
        if value is not None and value <= 0:
            raise InputError(f"{option} must be above zero.")
    return Limits(seconds, size)


def choose_job(words: list[str] | None, module: bool | None) -> Job:
    """For a real run: as `make_job`, and `torchrun` may come first."""
    if not module and words and words[0] == "torchrun":
        return make_job(words[1:], "torch.distributed.run")
    return make_job(words, module)


def split_words(text: str, option: str) -> tuple[str, ...]:
    """As a shell would, with nothing expanded."""
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"{option} cannot be split into arguments: {str(error).lower()}.") from None
