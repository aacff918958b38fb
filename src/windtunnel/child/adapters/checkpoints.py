"""Checkpoints of `torch.save` and safetensors, whose large tensors a rehearsal neither reads nor writes."""

import io
import json
import os
import re
import struct
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any, NamedTuple

import torch

from ...core.trace.notes import Simplification
from .. import events
from ..events import Checkpoint, Order
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import LARGE_MODEL_BYTES, MIN_UNMATERIALIZED_BYTES, empty_unmaterialized, is_unmaterialized
from ..imports import wrap_on_import
from ..patches import Function, wrap


def install(gpu: VirtualGpu) -> None:
    wrap(torch.serialization, "_open_zipfile_writer", _open_writer)
    wrap(torch.serialization, "_load", partial(_load, gpu))
    wrap_on_import("safetensors", "safe_open", partial(_open, gpu))
    events.save.around(_save, Order.DEVICE)


# Which files are large checkpoints, and which of their bytes a rehearsal needs. Other files may hold data.

Read = Callable[[int, int], bytes]
"""Gives a number of bytes from an offset."""

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_NAMES_WEIGHTS = re.compile(rb"[\w\]]\.weight|\.experts\.|exp_avg|_parameters")


class Header(NamedTuple):
    """Of a safetensors file."""

    tensors: dict[str, Any]
    metadata: dict[str, str] | None
    size_bytes: int

    def span(self, name: str) -> range:
        start, stop = self.tensors[name]["data_offsets"]
        return range(self.size_bytes + start, self.size_bytes + stop)


def names_weights(index: bytes) -> bool:
    """Whether a file's header or pickle is that of a model or an optimizer."""
    return bool(_NAMES_WEIGHTS.search(index))


def read_header(read: Read, file_bytes: int) -> Header | None:
    """None for all but a sound safetensors file of weights, so that the library itself reports a damaged one."""
    try:
        (length,) = struct.unpack("<Q", read(0, 8))
        text = read(8, length) if length < min(file_bytes, _MAX_HEADER_BYTES) else b""
        tensors = json.loads(text)
        header = Header(tensors, tensors.pop("__metadata__", None), 8 + length)
        end = max(header.span(name).stop for name in tensors)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError):
        return None
    return header if end == file_bytes and names_weights(text) else None


def small_records(file: IO[bytes]) -> list[range] | None:
    """Where all but the large tensors lie in an archive of `torch.save`. None unless it is one, of weights."""
    try:
        archive = zipfile.ZipFile(file)
        records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        pickle = archive.read(next(record for record in records if record.filename.endswith("/data.pkl")))
    except (zipfile.BadZipFile, StopIteration):
        return None
    if not names_weights(pickle) or any(record.filename.endswith("/constants.pkl") for record in records):
        return None  # With constants it is TorchScript, which C++ loads.
    stops = [*(record.header_offset for record in records[1:]), archive.start_dir]
    return [
        range(record.header_offset, stop)
        for record, stop in zip(records, stops, strict=True)
        if record.file_size < MIN_UNMATERIALIZED_BYTES or "/data/" not in record.filename
    ]


# `torch.save` and `torch.load` (tried on torch 2.10 to 2.14): large weights are neither written nor read.

_LEFT_OUT = "windtunnel/left-out/"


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
            checkpoint.unwritten_bytes += size_bytes if is_unmaterialized(data) else 0
        if size_bytes < MIN_UNMATERIALIZED_BYTES or not is_unmaterialized(data):
            self._archive.write_record(name, data, size_bytes)
            return
        self._archive.write_record(_LEFT_OUT + name, "1", 1)
        if self._can_leave_holes:
            self._archive.write_record_metadata(name, size_bytes)


def _load(gpu: VirtualGpu, original: Function, archive: Any, *args: Any, **options: Any) -> Any:
    reader = _Reader(gpu, archive)
    if reader.has_unmaterialized_records:
        options["overall_storage"] = None  # With `mmap=True`, every record would be taken from the mapped file.
    return original(reader if reader.has_unmaterialized_records else archive, *args, **options)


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
        self.has_unmaterialized_records = self._is_large_checkpoint or bool(self._left_out)
        if self._is_large_checkpoint:
            gpu.note(Simplification("weights-not-read"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size_bytes: int, kind: Any) -> Any:
        if name in self._left_out or (self._is_large_checkpoint and size_bytes >= MIN_UNMATERIALIZED_BYTES):
            return empty_unmaterialized([size_bytes], torch.uint8)
        return self._archive.get_storage_from_record(name, size_bytes, kind)


def _last_offset(archive: Any, names: list[str]) -> int:
    """About the archive's size, since `version` is written last."""
    last = [name for name in ("version", ".data/version") if name in names]
    return max(map(archive.get_record_offset, [*last, names[-1]]))  # type: ignore[no-any-return]


# safetensors (tried on 0.8): the large tensors of a large checkpoint are neither read nor written.


def _dtypes() -> dict[str, torch.dtype]:
    __import__("safetensors.torch")
    return sys.modules["safetensors.torch"]._TYPES  # type: ignore[no-any-return]


def _open(gpu: VirtualGpu, original: Function, filename: Any, framework: str, device: Any = "cpu", **more: Any) -> Any:
    size_bytes = os.path.getsize(filename) if os.path.isfile(filename) else 0
    if size_bytes > LARGE_MODEL_BYTES and framework in ("pt", "torch", "pytorch"):
        header = read_header(partial(_read, filename), size_bytes)
        if header and all(each.get("dtype") in _dtypes() for each in header.tensors.values()):
            gpu.note(Simplification("weights-not-read"))
            return _Checkpoint(filename, header, device or "cpu")
    return original(filename, framework, device, **more)


def _read(filename: Any, offset: int, size_bytes: int) -> bytes:
    with open(filename, "rb") as file:
        return os.pread(file.fileno(), size_bytes, offset)


class _Checkpoint:
    """Stands for the object that `safe_open` gives."""

    def __init__(self, filename: Any, header: Header, device: Any) -> None:
        self._filename, self._header, self._device = os.path.abspath(filename), header, device

    def __enter__(self) -> "_Checkpoint":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._header.tensors)

    def offset_keys(self) -> list[str]:
        return sorted(self._header.tensors, key=lambda name: self._header.span(name).start)

    def metadata(self) -> dict[str, str] | None:
        return self._header.metadata

    def get_slice(self, name: str) -> "_Slice":
        if name not in self._header.tensors:
            raise sys.modules["safetensors"].SafetensorError(f"File does not contain tensor {name}")
        return _Slice(self._header.tensors[name], self._header.span(name), self._filename, self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}


class _Slice:
    def __init__(self, entry: dict[str, Any], span: range, filename: str, device: Any) -> None:
        self._entry, self._span, self._filename, self._device = entry, span, filename, device

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> torch.Tensor:
        shape, dtype, size_bytes = self.get_shape(), _dtypes()[self.get_dtype()], len(self._span)
        if 0 < size_bytes < MIN_UNMATERIALIZED_BYTES:
            data = bytearray(_read(self._filename, self._span.start, size_bytes))
            tensor = torch.frombuffer(data, dtype=dtype).view(shape).clone()
        else:
            tensor = empty_unmaterialized(shape, dtype)
        return tensor[index].to(self._device)


def _save(proceed: Function, checkpoint: Checkpoint) -> None:
    """The file has its true size, and holes for the weights."""
    tensors, filename, metadata = checkpoint.state, checkpoint.target, checkpoint.arguments.get("metadata")
    is_valid = checkpoint.library == "safetensors" and _is_valid(tensors)
    if not is_valid or sum(each.nbytes for each in tensors.values()) <= LARGE_MODEL_BYTES:
        proceed(checkpoint)
        return
    names = {dtype: name for name, dtype in _dtypes().items()}
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    copies = [tensor.detach().cpu() for _, tensor in ordered]
    with open(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for (_, tensor), on_host in zip(ordered, copies, strict=True):
            if tensor.nbytes >= MIN_UNMATERIALIZED_BYTES and (is_unmaterialized(on_host) or not tensor.is_cpu):
                file.seek(tensor.nbytes, os.SEEK_CUR)
            elif tensor.nbytes:
                file.write(on_host.reshape(-1).view(torch.uint8).numpy().data)
        file.truncate()


def _is_valid(tensors: Any) -> bool:
    """What the library would refuse is left for it to refuse."""
    return (
        isinstance(tensors, dict)
        and all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in tensors.values())
        and all(each.is_contiguous() and each.dtype in _dtypes().values() for each in tensors.values())
        and all(len(names) == 1 for names in sys.modules["safetensors.torch"]._find_shared_tensors(tensors))
    )
