"""Which files are large checkpoints, and which of their bytes a rehearsal needs. Other files may hold data."""

import json
import re
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ..gpu.host_weights import LEAST_HOLLOW_BYTES

Read = Callable[[int, int], bytes]
"""Gives a number of bytes from an offset."""

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit.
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
        text = read(8, length) if length < min(file_bytes, _MOST_HEADER_BYTES) else b""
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
        if record.file_size < LEAST_HOLLOW_BYTES or "/data/" not in record.filename
    ]
