"""Scalars in a TensorBoard event file.

TensorBoard's own reader would bring protobuf and gRPC into the user's environment for five fields. The numbers of
the fields are those of TensorFlow's `event.proto`, `summary.proto` and `tensor.proto`.
"""

import struct
from collections.abc import Iterator
from typing import IO

from windtunnel.diagnose.seeds.metrics.samples import NoMetricError, Sample

_RECORD_HEAD = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_LARGEST_SCALAR_RECORD_BYTES = 1 << 20
_EVENT_STEP, _EVENT_SUMMARY = 2, 5
_VALUE_TAG, _VALUE_FLOAT, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_CONTENT = 1, 4
# By dtype: the layout of a packed value, and the field that lists it. Those of integers hold varints.
_TENSOR_LAYOUTS = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10)}
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def event_samples(stream: IO[bytes]) -> Iterator[Sample]:
    try:
        for record in _records(stream):
            event = dict(_fields(record))
            step = _varint(event.get(_EVENT_STEP, b"\0"), 0)[0]
            for _, entry in _fields(event.get(_EVENT_SUMMARY, b"")):
                fields = dict(_fields(entry))
                if (value := _scalar(fields)) is not None:
                    tag = fields.get(_VALUE_TAG, b"").decode(errors="replace")
                    yield Sample(tag, value, f"{tag}: {value:.7g} at step {step}")
    except (LookupError, EOFError, struct.error):
        # What was read before the damage is not the end of the run, so it must not pass for it.
        raise NoMetricError("its TensorBoard file is cut short or damaged") from None


def _records(stream: IO[bytes]) -> Iterator[bytes]:
    size = stream.seek(0, 2)
    stream.seek(0)
    while head := stream.read(_RECORD_HEAD.size):
        (length,) = _RECORD_HEAD.unpack(head)
        end = stream.tell() + length + _CHECKSUM_BYTES
        if end > size or not length:  # A crash of the machine can leave zeros in place of the last records.
            raise EOFError
        if length <= _LARGEST_SCALAR_RECORD_BYTES:
            yield stream.read(length)
        stream.seek(end)


def _scalar(value: dict[int, bytes]) -> float | None:
    if _VALUE_FLOAT in value:
        return float(struct.unpack("<f", value[_VALUE_FLOAT])[0])
    tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
    layout, field = _TENSOR_LAYOUTS.get(tensor.get(_TENSOR_DTYPE, b"\0")[0], ("", 0))
    data = tensor.get(_TENSOR_CONTENT) or tensor.get(field)
    if not layout or not data:
        return None
    if layout in ("<i", "<q") and not tensor.get(_TENSOR_CONTENT):
        number, end = _varint(data, 0)
        return float(number - (number >> 63 << 64)) if end == len(data) else None
    return float(struct.unpack(layout, data)[0]) if len(data) == struct.calcsize(layout) else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field of a protocol buffer, by number, with its bytes undecoded."""
    end = 0
    while end < len(message):
        key, start = _varint(message, end)
        if key & 7 == _VARINT:
            end = _varint(message, start)[1]
        elif key & 7 == _LENGTH_FIRST:
            length, start = _varint(message, start)
            end = start + length
        else:
            end = start + _FIXED_BYTES[key & 7]
        if end > len(message):
            raise EOFError
        yield key >> 3, message[start:end]


def _varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for index in range(10):
        byte = data[start + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise EOFError
