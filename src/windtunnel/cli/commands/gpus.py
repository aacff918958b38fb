"""`windtunnel gpus`."""

from functools import partial
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer
from windtunnel.cli.options.gpu import GpuFileOption, complete_gpu
from windtunnel.core.hardware.report import describe_gpus
from windtunnel.render.gpus import show_gpus


def gpus(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="An id, a short name, or the name that nvidia-smi prints.", autocompletion=complete_gpu
        ),
    ] = None,
    mig: Annotated[bool, typer.Option("--mig", help="List the card's MIG profiles.")] = False,
    mig_layout: Annotated[
        str | None,
        typer.Option(metavar="PROFILES", help="Plan a split, with a profile for each user, such as 3g.40gb,3g.40gb."),
    ] = None,
    gpu_file: GpuFileOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the GPUs that Windtunnel knows, or show one.

    Example: windtunnel gpus a100-80gb --mig
    """
    report = describe_gpus(name, gpu_file, with_mig=mig, layout=mig_layout)
    answer("gpus", report, partial(show_gpus, gpu_file=gpu_file), as_json=as_json)
