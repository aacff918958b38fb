"""Puts the rank together."""

import torch

from ..gpu.gpu import VirtualGpu
from . import deepspeed, pipelining, saving, shortcuts, spawning
from .devices import Devices


def install(gpu: VirtualGpu) -> None:
    spawning.install(gpu)
    if gpu.rank.gpus_per_node > 1:
        Devices(gpu).install()
    if torch.distributed.is_available():
        from . import joining, objects

        joining.install(gpu)
        objects.install(gpu)
        deepspeed.install(gpu)
        pipelining.install()
        saving.install()
        shortcuts.install()
