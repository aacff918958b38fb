"""`windtunnel doctor`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer
from windtunnel.cli.options.gpu import complete_gpu
from windtunnel.core.errors import InputError
from windtunnel.core.units.counts import read_option
from windtunnel.core.units.numbers import parse_seconds
from windtunnel.render.doctor import show_doctor
from windtunnel.render.waiting import reading

# The system refuses to wait for an absurd time.
_LONGEST_SECONDS = 86_400


def doctor(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE|-", help="A paste, a log or a Dockerfile. - is standard input.")
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Plan for this card, such as h100 or sm_86.", autocompletion=complete_gpu),
    ] = None,
    driver: Annotated[str | None, typer.Option(metavar="VERSION", help="Plan for this driver, such as 535.")] = None,
    cuda: Annotated[str | None, typer.Option(metavar="VERSION", help="Plan for a torch built with this CUDA.")] = None,
    torch: Annotated[str | None, typer.Option(metavar="VERSION", help="Plan for this torch, such as 2.5.1.")] = None,
    image: Annotated[str | None, typer.Option(metavar="TAG", help="Plan for this container image.")] = None,
    python: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The interpreter or environment to check. Default: `python` on the PATH."),
    ] = None,
    time_limit: Annotated[str, typer.Option(metavar="TIME", help="How long one live probe may take.")] = "2m",
    as_json: JsonOption = False,
) -> None:
    """Say what is wrong with a CUDA stack: this machine's, a pasted one or a planned one.

    Example: windtunnel doctor

    Example: windtunnel doctor --gpu h100 --driver 535
    """
    # Late, so that `windtunnel --help` does not compile its patterns.
    from windtunnel.diagnose.doctor.diagnosis import diagnose
    from windtunnel.diagnose.doctor.planned import Choices

    choices = Choices(gpu=gpu, driver=driver, cuda=cuda, torch=torch, image=image)
    seconds = read_option("--time-limit", time_limit, parse_seconds)
    if not seconds:
        raise InputError("--time-limit must be above zero.")
    is_live = file is None and choices == Choices()
    with reading(file, "Checking this machine" if is_live else "Reading"):
        report = diagnose(file, choices, python, min(seconds, _LONGEST_SECONDS))
    answer("doctor", report, partial(show_doctor, file=file), as_json=as_json)
