"""The size of each checkpoint that the script writes, and of the one that it would."""

import io
import os
import traceback
from collections.abc import Iterable
from functools import partial

import torch

from ...core.trace.file import TraceWriter
from ...core.trace.host import Saved, TrainingState
from .. import events
from ..events import Checkpoint
from ..gpu.backend import native
from ..gpu.operators import tensors_in
from . import tally


def install(trace: TraceWriter) -> None:
    events.save.after(partial(_record, trace))


def weigh_state(modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> TrainingState:
    with native.DisableTorchFunction():
        trained, state_bytes = {}, 0
        for optimizer in optimizers:
            for parameter in tensors_in(optimizer.param_groups):
                if parameter.requires_grad and id(parameter) not in trained:
                    trained[id(parameter)] = _shards(parameter) * _size_bytes(parameter)
                    state = tensors_in(optimizer.state.get(parameter, {}))
                    state_bytes += _shards(parameter) * sum(map(_size_bytes, state))
        held = (vars(module).get(kind, {}) for module in modules for kind in ("_parameters", "_buffers"))
        frozen = {id(each): each for each in tensors_in(list(held)) if each.device.type == "cuda"}
        frozen_bytes = sum(_shards(each) * _size_bytes(each) for each in frozen.values() if not each.requires_grad)
        return TrainingState(sum(trained.values()), frozen_bytes, state_bytes)


def _size_bytes(tensor: torch.Tensor) -> int:
    """A DTensor counts its elements on all ranks."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def _shards(parameter: torch.Tensor) -> int:
    """The first FSDP leaves plain tensors that hold this rank's part."""
    is_part = getattr(parameter, "_fsdp_flattened", False) and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_part else 1


def _record(trace: TraceWriter, checkpoint: Checkpoint, _: object) -> None:
    target = checkpoint.target
    file = os.path.abspath(os.fsdecode(target)) if isinstance(target, str | os.PathLike) else None
    if isinstance(target, io.BytesIO) and checkpoint.unwritten_bytes:  # As Lightning saves: in memory first.
        vars(target).setdefault("windtunnel_holds", []).append(tally.hollow.hold(checkpoint.unwritten_bytes))
    # Nothing is counted of torch's older format, in which it also pickles a lone tensor.
    if size_bytes := checkpoint.size_bytes or (os.path.getsize(file) if file else 0):
        trace.add(Saved(file, size_bytes, checkpoint.library == "torch" and _is_in_distributed_checkpoint()))


def _is_in_distributed_checkpoint() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint") for frame in frames)
