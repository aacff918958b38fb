"""Facts that follow from others: from a version's tag, from the wheels beside torch, from an error's text."""

import re

from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.stack import Device, Stack
from windtunnel.diagnose.doctor.versions import Pair, cuda_in_tag, from_cuda_code, packed, pair, series, unpacked


def fill_in(stack: Stack) -> None:
    _from_symptoms(stack)
    _from_listing(stack)
    _from_tag(stack)


def _from_symptoms(stack: Stack) -> None:
    if found := stack.seen("gpu_found"):
        _learn_gpu(stack, pair(found.values["cc"]), found.values["name"])
    if described := stack.seen("gpu_refused", "gpu_described"):
        _learn_gpu(stack, unpacked(described.values["sm"]), None)
    if (listed := stack.seen("architecture_list")) and not stack.architectures:
        stack.architectures = tuple(re.findall(r"\w+", listed.values["list"].lower()))
    if (refusal := stack.seen("driver_too_old")) and "code" in refusal.values:
        stack.driver_cuda = from_cuda_code(int(refusal.values["code"]))
    if (build := stack.seen("nvcc_refused", "nvcc_minor_differs")) and build.values:
        stack.nvcc = pair(build.values["nvcc"])
        stack.torch_cuda = stack.torch_cuda or pair(build.values["torch"])
    if stack.seen("built_without_cuda"):
        stack.accelerator = stack.accelerator or "cpu"


def _learn_gpu(stack: Stack, capability: Pair, name: str | None) -> None:
    if capability in stack.capabilities:
        return
    unknown = [device for device in stack.devices.values() if device.capability is None]
    if unknown:
        unknown[0].capability = capability
    else:
        stack.add_device(max(stack.devices, default=-1) + 1, Device(name or f"sm_{packed(capability)} GPU", capability))


def _from_listing(stack: Stack) -> None:
    listed = stack.packages.get("torch")
    if listed and stack.torch and listed.base_version != stack.torch.base_version:
        # The listing is of another environment than the Python that ran, so it says nothing about this torch.
        stack.foreign_listing, stack.packages = True, {}
    elif listed and not (stack.torch and stack.torch.local):
        stack.torch = listed


def _from_tag(stack: Stack) -> None:
    tag = (stack.torch and stack.torch.local) or ""
    if re.match("rocm|xpu", tag):
        stack.accelerator = "other"
    elif tag.startswith("cpu"):
        stack.accelerator = stack.accelerator or "cpu"
    if stack.accelerator in (None, "cuda"):
        stack.torch_cuda = stack.torch_cuda or cuda_in_tag(tag) or _runtime_beside_torch(stack)
    if stack.torch_cuda:
        stack.accelerator = stack.accelerator or "cuda"


def _runtime_beside_torch(stack: Stack) -> Pair | None:
    """PyPI's torch has no tag, but pins its CUDA runtime. Others bring runtimes too, so it must be alone."""
    runtimes = {series(version) for name, version in stack.packages.items() if name.startswith("nvidia-cuda-runtime")}
    release = tables.release(stack.torch)
    return release.pypi_cuda if release and runtimes == {release.pypi_cuda} else None
