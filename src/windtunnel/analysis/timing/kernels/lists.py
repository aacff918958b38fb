"""Kernels over lists of tensors, which is how optimizers update (`MultiTensorApply.cuh` in PyTorch)."""

from math import ceil

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.tensors import moved_bytes, total_bytes
from windtunnel.core.trace.shared import Kernel, TensorSpec

_CHUNK_ELEMENTS, _CHUNKS_PER_LAUNCH = 65_536, 320
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)
"""By the number of lists, whose addresses must all fit in the kernel's arguments."""
# A launch has too few blocks to keep memory busy while the first ones start and the last ones end.
_RAMP_SECONDS = 4e-6


def list_seconds(kernel: Kernel, card: Card) -> float:
    size_bytes = moved_bytes(kernel)
    if kernel.name.startswith("_fused_"):  # The schema says that gradients are written, which only a scaler does.
        size_bytes -= total_bytes(kernel.arguments.get("grads", []))
    return size_bytes / card.bytes_per_second + list_launches(kernel) * _RAMP_SECONDS


def list_launches(kernel: Kernel) -> int:
    lists = [each for each in kernel.arguments.values() if isinstance(each, list) and each]
    lists = [each for each in lists if isinstance(each[0], TensorSpec)] or [kernel.outputs]
    chunks = sum(ceil(each.numel / _CHUNK_ELEMENTS) for each in lists[0])
    most_tensors = _TENSORS_PER_LAUNCH[min(len(lists), len(_TENSORS_PER_LAUNCH)) - 1]
    return max(ceil(chunks / _CHUNKS_PER_LAUNCH), ceil(len(lists[0]) / most_tensors))
