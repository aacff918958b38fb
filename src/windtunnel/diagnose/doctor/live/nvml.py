"""The driver and the cards, from NVML. Each error that is handled here is one that nvml.h lists for that call."""

import re
import threading
from collections.abc import Callable
from typing import Any

import pynvml

from windtunnel.diagnose.doctor.architecture import device_named
from windtunnel.diagnose.doctor.stack import Device, Stack, Symptom
from windtunnel.diagnose.doctor.versions import from_cuda_code

_SYMPTOMS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no_driver",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "no_driver",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "driver_mismatch",
    pynvml.NVML_ERROR_GPU_IS_LOST: "gpu_lost",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "gpu_lost",
    pynvml.NVML_ERROR_IRQ_ISSUE: "gpu_lost",
}


def ask_nvml(time_limit_seconds: float) -> Stack:
    """A wedged driver never answers, so it is asked in a thread that can be left behind."""
    stack = Stack("live")
    thread = threading.Thread(target=_ask, args=(stack,), daemon=True)
    thread.start()
    thread.join(time_limit_seconds)
    if thread.is_alive():
        return Stack("live", has_nvidia_hardware=True, symptoms={"nvml_hangs": Symptom("no answer from NVML")})
    return stack


def _ask(stack: Stack) -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        _record(stack, error, "nvml_refused")
        return
    try:
        stack.driver = _driver_version()
        stack.driver_cuda = _optional(lambda: from_cuda_code(pynvml.nvmlSystemGetCudaDriverVersion()))
        for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
            _read_device(stack, index)
    finally:
        _optional(pynvml.nvmlShutdown)


def _driver_version() -> str | None:
    version = re.match(r"\d+(?:\.\d+)*", _optional(pynvml.nvmlSystemGetDriverVersion) or "")
    return version[0] if version else None


def _read_device(stack: Stack, index: int) -> None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        # A scheduler denies us the cards of other jobs, and that is no fault. One off the bus often gives UNKNOWN.
        _record(stack, error, "gpu_lost" if error.value == pynvml.NVML_ERROR_UNKNOWN else None)
        return
    name = _optional(lambda: pynvml.nvmlDeviceGetName(handle)) or f"GPU {index}"
    capability = _optional(lambda: tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
    device = stack.add_device(index, Device(name, capability) if capability else device_named(name))
    device.mig_enabled = _optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0]) == pynvml.NVML_DEVICE_MIG_ENABLE
    if device.mig_enabled:
        _read_instances(stack, handle)


def _read_instances(stack: Stack, handle: Any) -> None:
    """An empty slot gives NOT_FOUND. After any other error the count stays unknown."""
    slots = _optional(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    names = []
    for slot in range(slots or 0):
        try:
            names.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                slots = None
    if names or slots:
        stack.mig_instances = (stack.mig_instances or 0) + len(names)
    if names:
        stack.mig_names_are_old = names[0].startswith("MIG-GPU-")


def _record(stack: Stack, error: Any, otherwise: str | None) -> None:
    if name := _SYMPTOMS.get(error.value, otherwise):
        stack.symptoms.setdefault(name, Symptom(f"NVML: {error}"))


def _optional(query: Callable[[], Any]) -> Any:
    """None where the card or an old driver does not support the query, or answers with bytes that are no text."""
    try:
        return query()
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
