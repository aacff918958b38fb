"""The size of each checkpoint that the script writes, and of the one that it would."""

import io
import os
import traceback
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from ...core.trace.file import TraceWriter
from ...core.trace.host import Saved, TrainingState
from ..gpu.backend import native
from ..gpu.host_weights import is_hollow
from ..gpu.operators import tensors_in
from ..imports import when_imported
from ..patches import Function, wrap
from . import tally


def install(trace: TraceWriter) -> None:
    wrap(torch.serialization, "_open_zipfile_writer", partial(_open_archive, trace))
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", partial(_save_file, trace)))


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


def _open_archive(trace: TraceWriter, original: Function, target: Any) -> Any:
    opener = original(target)
    opener.file_like = _Counting(opener.file_like, trace, target)
    return opener


class _Counting:
    def __init__(self, archive: Any, trace: TraceWriter, target: Any) -> None:
        self._archive, self._trace, self._target = archive, trace, target
        self._size_bytes = self._hollow_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._hollow_bytes += size_bytes * is_hollow(data)
        self._archive.write_record(name, data, size_bytes)

    def write_end_of_file(self) -> None:
        self._archive.write_end_of_file()
        target = self._target
        if isinstance(target, io.BytesIO):  # As Lightning saves: the whole checkpoint is in memory first.
            vars(target).setdefault("windtunnel_holds", []).append(tally.hollow.hold(self._hollow_bytes))
        self._trace.add(Saved(_name(target), self._size_bytes, _is_in_distributed_checkpoint()))


def _save_file(trace: TraceWriter, original: Function, tensors: Any, filename: Any, *args: Any, **options: Any) -> Any:
    result = original(tensors, filename, *args, **options)
    trace.add(Saved(_name(filename), os.path.getsize(filename)))
    return result


def _is_in_distributed_checkpoint() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint") for frame in frames)


def _name(target: Any) -> str | None:
    return os.path.abspath(os.fsdecode(target)) if isinstance(target, str | os.PathLike) else None
