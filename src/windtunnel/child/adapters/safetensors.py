"""safetensors (tried on 0.8): the large tensors of a large checkpoint are neither read nor written."""

import json
import os
import struct
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...core.trace.notes import Simplification
from .. import events
from ..events import Checkpoint, Order
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import LARGE_MODEL_BYTES, LEAST_HOLLOW_BYTES, is_hollow, new_hollow
from ..patches import Function, wrap
from .checkpoints import Header, read_header


def read_headers(gpu: VirtualGpu, module: ModuleType) -> None:
    wrap(module, "safe_open", partial(_open, gpu))


def write_headers(gpu: VirtualGpu, module: ModuleType) -> None:
    events.save.around(_save, Order.DEVICE)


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
        if 0 < size_bytes < LEAST_HOLLOW_BYTES:
            data = bytearray(_read(self._filename, self._span.start, size_bytes))
            tensor = torch.frombuffer(data, dtype=dtype).view(shape).clone()
        else:
            tensor = new_hollow(shape, dtype)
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
            if tensor.nbytes >= LEAST_HOLLOW_BYTES and (is_hollow(on_host) or not tensor.is_cpu):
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
