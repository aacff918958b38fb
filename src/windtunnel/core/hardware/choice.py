"""The card that a command's options name."""

from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu, find_gpu, load_gpu_file

DEFAULT_GPU = "h100"


def named_gpu(name: str | None, file: Path | None) -> Gpu | None:
    if name is not None and file is not None:
        raise InputError("Give --gpu or --gpu-file, not both.")
    return load_gpu_file(file) if file is not None else None if name is None else find_gpu(name)
