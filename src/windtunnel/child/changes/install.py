"""Applies the changes that were asked for."""

from collections.abc import Sequence

from .. import events
from ..events import Order
from ..gpu.gpu import VirtualGpu
from . import models, precision, switches
from .stage import Stage

_CHANGES = {
    "bf16": precision.use_bf16,
    "fp16": precision.use_fp16,
    "tf32": switches.allow_tf32,
    "fused-optimizer": switches.fuse_optimizers,
    "expandable-segments": switches.expand_segments,
    "deterministic": switches.be_deterministic,
    "channels-last": models.use_channels_last,
    "checkpointing": models.checkpoint_blocks,
    "compile": models.compile_models,
}


def apply_changes(gpu: VirtualGpu, names: Sequence[str]) -> None:
    stage = Stage(gpu)
    for name, change in _CHANGES.items():
        if name in names:
            change(stage)
    if names:
        events.forward.around(stage.call_module, Order.CHANGE)
