"""Failures that were seen and that no other rule explains."""

import re

from windtunnel.core.results.common import Finding
from windtunnel.core.results.doctor import Probe
from windtunnel.diagnose.doctor.rules.common import Findings, finding
from windtunnel.diagnose.doctor.rules.driver import INSTALL_DRIVER
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.wheels import pip

_EXPLAIN_NO_CUDA = {"cpu-only-wheel", "not-a-cuda-build", "no-driver"}


def unexplained(stack: Stack, findings: list[Finding]) -> list[Finding]:
    explained = any(found.severity == "error" for found in findings)
    accounted_for = explained or any(found.code in _EXPLAIN_NO_CUDA for found in findings)
    return [*_contradictions(stack), *_probes(stack, explained), *([] if accounted_for else _no_cuda(stack))]


def _contradictions(stack: Stack) -> Findings:
    if stack.contradictions:
        message = f"The text gives two values for: {', '.join(sorted(stack.contradictions))}. The first was taken."
        yield finding("warning", "several-stacks", message, "Paste one environment at a time.")
    elif stack.foreign_listing:
        message = "The package list is of another torch than the one that ran, or of several, so it was set aside."
        yield finding(
            "warning", "several-stacks", message, "List the packages of the right Python:\npython -m pip list"
        )


def _probes(stack: Stack, explained: bool) -> Findings:
    for probe in stack.probes.values():
        fix = "Run that step alone in the same environment to see its whole output."
        if probe.name == "all_reduce":
            fix = (
                "Run a job with NCCL_DEBUG=INFO. If this mends it, PCIe ACS or the IOMMU blocks the link:\n"
                "export NCCL_P2P_DISABLE=1"
            )
        elif probe.name == "import":
            fix = f"Check the installation:\n{pip(stack)} check"
        if probe.outcome == "timed-out":
            message = (
                f"The {probe.name} probe {probe.detail}. A slow disk can cause that too; --time-limit allows more."
            )
            yield finding("warning", "probe-timed-out", message, fix)
        elif probe.outcome != "passed" and _found_it_taken(probe, stack):
            message = f"The {probe.name} probe found the GPU full or taken, so it shows nothing about the stack."
            yield finding("warning", "gpu-busy", message, "See who holds the memory:\nnvidia-smi")
        elif probe.outcome != "passed" and not explained:
            yield finding("error", "probe-failed", f"The {probe.name} probe {probe.outcome}: {probe.detail}", fix)


def _found_it_taken(probe: Probe, stack: Stack) -> bool:
    if probe.name == "all_reduce":  # Its ranks print their errors. In exclusive mode, we hold the first card ourselves.
        return bool(stack.seen("out_of_memory", "gpu_taken"))
    return bool(re.search("out of memory|busy or unavailable", probe.detail or ""))


def _no_cuda(stack: Stack) -> Findings:
    seen = stack.seen("no_device")
    if not seen and stack.cuda_available is not False:
        return
    evidence = f"CUDA says {seen}" if seen else "torch says that CUDA is not available"
    visible = stack.variables.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and _hides_every_gpu(visible, stack):
        message = f"{evidence}, and CUDA_VISIBLE_DEVICES={visible!r} selects no GPU."
        yield finding("warning", "gpus-hidden", message, "Unless that is meant:\nunset CUDA_VISIBLE_DEVICES")
    elif stack.seen("no_driver_listed") and not stack.shows_gpu:
        message = f"{evidence}, and the report found no driver. That is right only where there is no NVIDIA GPU."
        yield finding("warning", "no-driver", message, INSTALL_DRIVER)
    elif stack.cuda_available:
        message = f"{evidence}, although CUDA starts for torch. Some process or library of the job saw no GPU."
        yield finding("warning", "cuda-unavailable", message, "Check CUDA_VISIBLE_DEVICES in the job itself.")
    elif stack.devices and not stack.contradictions:
        fix = (
            "Check CUDA_VISIBLE_DEVICES. After a suspend or a driver update, reboot or reload the module:\n"
            "sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm"
        )
        yield finding("error", "cuda-unavailable", f"{evidence}, although a GPU is listed. No cause is shown.", fix)
    else:
        yield finding(
            "warning",
            "cuda-unavailable",
            f"{evidence}, and no cause is shown.",
            "See whether the driver finds a GPU:\nnvidia-smi",
        )


def _hides_every_gpu(visible: str, stack: Stack) -> bool:
    """CUDA stops reading the list at its first invalid entry."""
    first = visible.partition(",")[0].strip()
    if first.isdecimal():
        return bool(stack.devices) and first not in map(str, stack.devices)
    return not first.startswith(("GPU-", "MIG-"))
