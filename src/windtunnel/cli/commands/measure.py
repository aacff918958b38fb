"""`windtunnel measure`."""

from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.answer import JsonOption, answer, invocation
from windtunnel.cli.options import script as shared
from windtunnel.cli.options.gpu import GpuFileOption, complete_gpu
from windtunnel.cli.suggestions.real_runs import after_measure
from windtunnel.core.errors import InputError
from windtunnel.core.hardware.choice import choose_gpu
from windtunnel.rehearsal.calibration import encode_calibration, read_calibration
from windtunnel.rehearsal.launchers.command import read_command
from windtunnel.rehearsal.measure import WARM_UP_STEPS, as_calibration, measure_script
from windtunnel.render.files import check_output_path, write_whole
from windtunnel.render.measure import show_measure
from windtunnel.render.terminal import make_console, plain
from windtunnel.runtime import find_interpreter

SETTINGS = shared.SETTINGS


def measure(
    words: shared.ScriptWords = None,
    steps: Annotated[int, typer.Option(metavar="N", min=WARM_UP_STEPS + 1, help="How many steps to run.")] = 12,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the figures in a .json file, for `run --calibration`.")
    ] = None,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with figures saved earlier.")] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The card, from `windtunnel gpus`. Default: by the device's own name.",
            autocompletion=complete_gpu,
        ),
    ] = None,
    gpu_file: GpuFileOption = None,
    as_json: JsonOption = False,
    module: shared.ModuleOption = None,
    python: shared.PythonOption = None,
    allow_write: shared.AllowWriteOption = None,
    time_limit: shared.TimeLimitOption = None,
    host_memory: shared.HostMemoryOption = None,
) -> None:
    """Run a few steps on the real device, and show the figures beside the prediction.

    Example: windtunnel measure --save a100.json train.py --batch-size 8

    The script's files are as safe as in a rehearsal.
    """
    job, world = read_command(words, module, None, python=python)
    if world.is_launched:
        raise InputError("`measure` times one process on one GPU. Leave out the launcher, and name the script itself.")
    if save:
        check_output_path("--save", save, ".json")
    report = measure_script(
        job,
        find_interpreter(python, oldest_torch="2.5"),
        steps=steps,
        gpu=choose_gpu(gpu, gpu_file) if gpu or gpu_file else None,
        earlier=read_calibration(against) if against else None,
        limits=shared.make_limits(time_limit, host_memory),
        allow_write=allow_write or (),
        output="stderr" if as_json else "stdout",
        variables=world.variables,
        tell=_tell,
    )

    def write() -> None:
        if save:
            write_whole("--save", save, encode_calibration(as_calibration(report, job)))

    step = after_measure(report, invocation.get().line, save)
    answer("measure", report, lambda console, _: show_measure(console, report, step), as_json=as_json, files=[write])


def _tell(stage: str) -> None:
    make_console(stderr=True).print(plain(stage, "dim"))
