"""Which GPUs a name stands for, and which of them compiled code runs on."""

import re
from collections.abc import Iterable
from typing import Literal

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import find_gpu
from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.stack import Device
from windtunnel.diagnose.doctor.versions import Pair, unpacked

# Jetson parts run only code that was compiled for them. CUDA 13.2 lifts that for Orin.
_EMBEDDED = {(5, 3), (6, 2), (7, 2), (8, 7)}
_EMBEDDED_UNIFIED_SINCE = (13, 2)
# Older wheels carry PTX for Kepler, which lacks half precision and leaves cuBLAS and cuDNN without kernels.
_OLDEST_USEFUL_PTX = (7, 0)


def device_named(name: str) -> Device:
    """A device with the compute capability that its name implies, if it implies one."""
    words = re.sub(r"[\s_-]+", " ", name.lower())
    return Device(name, next((row.capability for row in tables.architectures() if row.names.search(words)), None))


def planned_device(name: str) -> Device:
    """The device for `--gpu`: one of the catalog, another card by its full name, or a capability such as `sm_86`."""
    if match := re.fullmatch(r"sm_?([1-9]\d\d?)|([1-9]\d?)[.,](\d)", name.strip().lower()):
        digits = match[1] or match[2] + match[3]
        return Device(f"sm_{digits}", unpacked(digits))
    try:
        gpu = find_gpu(name)
    except InputError as error:
        if ":" not in name and (device := device_named(name[:100])).capability:
            return device
        known = str(error).partition(" `windtunnel gpus`")[0]
        raise InputError(f"{known} --gpu also takes a compute capability, such as sm_86.") from None
    return Device(gpu.name, gpu.compute_capability)


def how_it_runs(capability: Pair, compiled: Iterable[str], cuda: Pair | None) -> Literal["native", "ptx"] | None:
    """Machine code runs on later minors of its own major version, and PTX is compiled for any later GPU."""
    result: Literal["ptx"] | None = None
    exact_only = capability in _EMBEDDED and (cuda or (0, 0)) < _EMBEDDED_UNIFIED_SINCE
    for match in re.finditer(r"(sm|compute)_(\d{2,3})(a?)", " ".join(compiled)):
        target = unpacked(match[2])
        if target > capability or (match[3] and target != capability):
            continue
        if match[1] == "sm" and target[0] == capability[0] and (target == capability or not exact_only):
            return "native"
        if match[1] == "compute" and (target >= _OLDEST_USEFUL_PTX or target[0] == capability[0]):
            result = "ptx"
    return result


def toolkit_targets(cuda: Pair, capability: Pair) -> bool | None:
    """Whether this CUDA can produce machine code that runs on the GPU. None for a GPU that the table lacks."""
    known = tables.architecture(capability)
    if known is None:
        return None
    family = [row for row in tables.architectures() if row.capability[0] == capability[0]]
    first = min(row.first_cuda for row in family if row.capability <= capability)
    return first <= cuda and cuda[0] <= (known.last_cuda_major or cuda[0])
