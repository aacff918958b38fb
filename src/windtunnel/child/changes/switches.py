"""Changes of one setting. A switch is set again before each forward pass, in case the script has set it too."""

import os
from functools import partial
from typing import Any

import torch

from ...core.allocator import settings_text
from ..events import Order
from ..observations.usage import FUSABLE
from ..patches import Function, wrap
from .stage import Stage


def allow_tf32(stage: Stage) -> None:
    def allow() -> None:
        # The older switch sets the newer `fp32_precision` too. After only the newer, reading the older raises.
        torch.set_float32_matmul_precision("high")
        stage.applied("tf32", 'torch.set_float32_matmul_precision("high")')

    allow()
    stage.before_model.subscribe(lambda model: allow())


def be_deterministic(stage: Stage) -> None:
    def insist() -> None:
        torch.use_deterministic_algorithms(True)
        torch._C._set_cudnn_benchmark(False)
        stage.applied("deterministic", "torch.use_deterministic_algorithms(True) and no cudnn.benchmark")

    insist()
    stage.before_model.subscribe(lambda model: insist())


def expand_segments(stage: Stage) -> None:
    def add_setting() -> None:
        settings = filter(None, (settings_text(os.environ), "expandable_segments:True"))
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ",".join(settings)  # Of the variables, the one that is read first.
        stage.applied("expandable-segments", "PYTORCH_ALLOC_CONF=expandable_segments:True")

    stage.gpu.memory.starting.subscribe(add_setting, Order.DEVICE)


def fuse_optimizers(stage: Stage) -> None:
    def make(name: str, original: Function, optimizer: Any, /, *args: Any, **options: Any) -> None:
        if type(optimizer).__name__ == name and not options.get("fused") and not options.get("differentiable"):
            options.update(fused=True, foreach=None)
            stage.applied("fused-optimizer", f"{name}(..., fused=True)")
        original(optimizer, *args, **options)

    for name in FUSABLE:
        wrap(torch.optim, f"{name}.__init__", partial(make, name))
