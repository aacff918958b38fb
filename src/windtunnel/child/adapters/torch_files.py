"""`torch.save` and `torch.load` (tried on torch 2.10 to 2.14): large weights are neither written nor read."""

import io
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...core.trace.notes import Simplification
from .. import events
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import LARGE_MODEL_BYTES, LEAST_HOLLOW_BYTES, is_hollow, new_hollow
from ..patches import Function, wrap
from .checkpoints import names_weights

_LEFT_OUT = "windtunnel/left-out/"


def leave_out_weights(gpu: VirtualGpu, module: ModuleType) -> None:
    wrap(module, "_open_zipfile_writer", _open_writer)
    wrap(module, "_load", partial(_load, gpu))


def _open_writer(original: Function, name_or_buffer: Any) -> Any:
    opener = original(name_or_buffer)
    is_file = torch.serialization._is_path(name_or_buffer) or isinstance(name_or_buffer, io.BufferedWriter | io.FileIO)
    opener.file_like = _Writer(opener.file_like, can_leave_holes=is_file)
    return opener


class _Writer:
    """A file gets its true size, with holes. A stream such as Lightning's BytesIO would fill those, and gets none."""

    def __init__(self, archive: Any, *, can_leave_holes: bool) -> None:
        self._archive, self._can_leave_holes = archive, can_leave_holes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size_bytes: int) -> None:
        if checkpoint := events.save.subject:
            checkpoint.size_bytes += size_bytes
            checkpoint.unwritten_bytes += size_bytes if is_hollow(data) else 0
        if size_bytes < LEAST_HOLLOW_BYTES or not is_hollow(data):
            self._archive.write_record(name, data, size_bytes)
            return
        self._archive.write_record(_LEFT_OUT + name, "1", 1)
        if self._can_leave_holes:
            self._archive.write_record_metadata(name, size_bytes)


def _load(gpu: VirtualGpu, original: Function, archive: Any, *args: Any, **options: Any) -> Any:
    reader = _Reader(gpu, archive)
    if reader.has_hollow_records:
        options["overall_storage"] = None  # With `mmap=True`, every record would be taken from the mapped file.
    return original(reader if reader.has_hollow_records else archive, *args, **options)


class _Reader:
    def __init__(self, gpu: VirtualGpu, archive: Any) -> None:
        self._archive = archive
        names = archive.get_all_records()
        self._left_out = {name.removeprefix(_LEFT_OUT) for name in names if name.startswith(_LEFT_OUT)}
        self._is_large_checkpoint = (
            "data.pkl" in names
            and _last_offset(archive, names) > LARGE_MODEL_BYTES
            and names_weights(archive.get_record("data.pkl"))
        )
        self.has_hollow_records = self._is_large_checkpoint or bool(self._left_out)
        if self._is_large_checkpoint:
            gpu.note(Simplification("weights-not-read"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size_bytes: int, kind: Any) -> Any:
        if name in self._left_out or (self._is_large_checkpoint and size_bytes >= LEAST_HOLLOW_BYTES):
            return new_hollow([size_bytes], torch.uint8)
        return self._archive.get_storage_from_record(name, size_bytes, kind)


def _last_offset(archive: Any, names: list[str]) -> int:
    """About the archive's size, since `version` is written last."""
    last = [name for name in ("version", ".data/version") if name in names]
    return max(map(archive.get_record_offset, [*last, names[-1]]))  # type: ignore[no-any-return]
