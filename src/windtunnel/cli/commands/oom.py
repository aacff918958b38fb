"""`windtunnel oom`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer
from windtunnel.cli.options.gpu import GpuFileOption, complete_gpu
from windtunnel.core.errors import InputError
from windtunnel.core.hardware.choice import choose_gpu
from windtunnel.diagnose.oom import explain_file, explain_readings
from windtunnel.render.oom import show_oom
from windtunnel.render.waiting import reading


def oom(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE|-", help="A log, a pasted error or a PyTorch memory snapshot. - is standard input."
        ),
    ] = None,
    readings: Annotated[
        list[str] | None,
        typer.Option(
            "--reading",
            metavar="GPU:BATCH:MEMORY",
            help="What a run used, such as t4:16:3800MiB, or t4:64:oom for one that failed. Give several.",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The card, where the file does not say. With readings, one to predict for.",
            autocompletion=complete_gpu,
        ),
    ] = None,
    gpu_file: GpuFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a job ran out of GPU memory, and what to do.

    Example: windtunnel oom train.log

    Example: windtunnel oom --reading t4:8:3GiB --reading t4:16:5GiB --gpu l4
    """
    if file and readings:
        raise InputError("Give a file or --reading, not both.")
    if not file and not readings and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Give a log or a snapshot (`windtunnel oom train.log`), - to paste one, or --reading.")
    card = None if gpu is None and gpu_file is None else choose_gpu(gpu, gpu_file)
    named = ["--gpu-file", str(gpu_file)] if gpu_file else ["--gpu", card.id] if card else []
    with reading(file):
        report = explain_readings(readings, card) if readings else explain_file(file or Path("-"), card)
    answer("oom", report, partial(show_oom, card=named), as_json=as_json)
