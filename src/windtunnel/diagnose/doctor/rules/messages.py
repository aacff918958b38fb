"""Rules for error messages: those that mean one thing on any stack, and those that no other rule explains."""

import re

from windtunnel.core.results.common import Finding, Severity
from windtunnel.core.results.doctor import Probe
from windtunnel.core.results.fix import Fix
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.rules.driver import INSTALL_DRIVER
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.wheels import pip

_Meanings = dict[str, tuple[Severity, str, str, Fix | None]]
"""By symptom: the severity, the code, what it means, and the fix."""

_MEANINGS: _Meanings = {
    "stub_driver": (
        "error",
        "library-shadowed",
        "The toolkit's stub of libcuda, which is only for linking, is loaded in place of the driver.",
        Fix("Take the `stubs` folder off the search path:", "unset LD_LIBRARY_PATH"),
    ),
    "no_fabric_manager": (
        "error",
        "fabric-manager-missing",
        "A machine with NVSwitch needs the fabric manager, of exactly the driver's version.",
        Fix("Install it if need be, then:", "sudo systemctl enable --now nvidia-fabricmanager"),
    ),
    "no_container_runtime": (
        "error",
        "container-runtime-missing",
        "Docker lacks the NVIDIA Container Toolkit.",
        Fix(
            "Install nvidia-container-toolkit, then:",
            "sudo nvidia-ctk runtime configure --runtime=docker",
            "sudo systemctl restart docker",
        ),
    ),
    "nvml_refused": (
        "error",
        "gpu-inaccessible",
        "This process may not use the GPU. A running container can lose it when the host's systemd reloads.",
        Fix("Restart the container, or check who may open the devices:", "ls -l /dev/nvidia*"),
    ),
    "nvml_hangs": (
        "warning",
        "driver-hangs",
        "The driver did not answer in time. It may be stuck.",
        Fix("Look for its errors:", "sudo dmesg | grep -i -e nvrm -e xid"),
    ),
    "gpu_lost": (
        "error",
        "gpu-lost",
        "The driver has lost a card, usually through power, heat or a bad slot.",
        Fix("Read the Xid error, then power the machine off and on:", "sudo dmesg | grep -i xid"),
    ),
    "ecc_error": (
        "error",
        "gpu-faulty",
        "The card or its link reports a hardware fault.",
        Fix("Move the job to another card, and give the machine's owner this:", "nvidia-smi -q -d ECC,ROW_REMAPPER"),
    ),
    "windows_dll": (
        "error",
        "library-missing",
        "Windows cannot load one of torch's libraries.",
        Fix(
            "If it is fbgemm.dll of torch 2.4.0, take 2.4.1. Else update the Visual C++ runtime:",
            "winget install Microsoft.VCRedist.2015+.x64",
        ),
    ),
    "glibc_too_old": (
        "error",
        "system-library-too-old",
        "A wheel was built on a newer Linux than this one.",
        Fix("Build the package in the traceback from source, or take an older release of it or a newer base image."),
    ),
    "libstdcxx_too_old": (
        "error",
        "system-library-too-old",
        "The libstdc++ that was loaded is older than the one that a package was built with.",
        Fix("Update the one in the message. In a conda environment:", "conda install -c conda-forge libstdcxx-ng"),
    ),
    "bitsandbytes_broken": (
        "error",
        "companion-mismatch",
        "bitsandbytes has no library for this CUDA, or cannot load it.",
        Fix(
            "Take a current release, then ask it:",
            "pip install --upgrade --no-deps bitsandbytes",
            "python -m bitsandbytes",
        ),
    ),
    "image_extension_broken": (
        "warning",
        "companion-mismatch",
        "torchvision's image decoder did not load. That matters only to torchvision.io.",
        Fix("If you use it, install the torchvision that goes with this torch, from the same index."),
    ),
    "mkl_broken": (
        "error",
        "companion-mismatch",
        "conda's torch was linked against an MKL older than 2024.1.",
        Fix("Go back to one:", 'conda install "mkl<2024.1"'),
    ),
    "compiler_too_new": (
        "error",
        "compiler-too-new",
        "Each nvcc accepts host compilers only up to some version.",
        Fix("Install the newest GCC that the message allows, and name it, as in:", "export CC=gcc-11 CXX=g++-11"),
    ),
    "no_c_compiler": (
        "error",
        "compiler-missing",
        "Triton, and so torch.compile, builds a small C file at run time.",
        Fix("Install a compiler:", "sudo apt install build-essential"),
    ),
    "triton_gpu": (
        "error",
        "triton-unsupported-gpu",
        "torch.compile needs compute capability 7.0 or newer.",
        Fix("Run without compiling:", "export TORCHDYNAMO_DISABLE=1"),
    ),
    "no_bfloat16": (
        "error",
        "precision-unsupported",
        "bf16 needs compute capability 8.0. The V100 and T4 lack it.",
        Fix("Use float16, with a GradScaler in training."),
    ),
    "nccl_failed": (
        "warning",
        "nccl-failed",
        "NCCL failed, and says why only when asked. Too little shared memory in a container is a common cause.",
        Fix("Give Docker --shm-size=8g, and run again with:", "export NCCL_DEBUG=INFO"),
    ),
    "no_builtin_flash": (
        "info",
        "no-builtin-flash",
        "This build, like the official Windows wheels, uses another attention backend. Results are still right.",
        Fix("Nothing to mend. Under WSL 2, the Linux wheels have it."),
    ),
    "sdp_kernel_deprecated": (
        "info",
        "sdp-kernel-deprecated",
        "torch.backends.cuda.sdp_kernel is on its way out.",
        Fix("Use torch.nn.attention.sdpa_kernel."),
    ),
}
# A job's errors that are often taken for the stack's. The live probes have rules of their own for these.
_OF_A_JOB: _Meanings = {
    "gpu_taken": (
        "warning",
        "gpu-busy",
        "The card is another process's alone, or is not ready.",
        Fix("See who holds it, and whether its compute mode is exclusive:", "nvidia-smi"),
    ),
    "library_failed": (
        "warning",
        "library-failed",
        "cuDNN or cuBLAS failed without saying why. A full card, a bad index and a second cuDNN all do that.",
        Fix("Try a smaller batch. Then run again with:", "export CUDA_LAUNCH_BLOCKING=1", "unset LD_LIBRARY_PATH"),
    ),
    "bad_kernel_input": (
        "warning",
        "job-error",
        "A kernel failed. That is mostly the job's fault, such as a label or a token id out of range.",
        Fix(
            "The traceback may point to a later line. For the true one, run again with:",
            "export CUDA_LAUNCH_BLOCKING=1",
        ),
    ),
    "no_such_device": (
        "warning",
        "job-error",
        "The job asked for a GPU that it cannot see. Those in CUDA_VISIBLE_DEVICES are numbered from 0 again.",
        Fix("Start no more ranks than there are GPUs, and use the new numbers."),
    ),
    "forked": (
        "warning",
        "job-error",
        "A forked process, such as a loader's worker, used CUDA after its parent had.",
        Fix('Keep workers on the CPU, or start them with multiprocessing_context="spawn".'),
    ),
    "out_of_memory": (
        "info",
        "out-of-memory",
        "The text seems to hold an out-of-memory error, which is no fault of the stack.",
        None,
    ),
}


def _explain(stack: Stack) -> Findings:
    meanings = _MEANINGS | (_OF_A_JOB if stack.source == "paste" else {})
    for name, (severity, code, meaning, fix) in meanings.items():
        # CUDA can work where NVML is barred or incomplete, as in a sandbox or on a Jetson.
        if (seen := stack.seen(name)) and not (name == "nvml_refused" and stack.passed("matmul")):
            yield finding(severity, code, f"{meaning} The evidence: {seen}.", fix)


_EXPLAIN_NO_CUDA = {"cpu-only-wheel", "not-a-cuda-build", "no-driver"}


def unexplained(stack: Stack, findings: list[Finding]) -> list[Finding]:
    explained = any(found.severity == "error" for found in findings)
    accounted_for = explained or any(found.code in _EXPLAIN_NO_CUDA for found in findings)
    return [*_contradictions(stack), *_probes(stack, explained), *([] if accounted_for else _no_cuda(stack))]


def _contradictions(stack: Stack) -> Findings:
    if stack.contradictions:
        message = f"The text gives two values for: {', '.join(sorted(stack.contradictions))}. The first was taken."
        yield finding("warning", "several-stacks", message, Fix("Paste one environment at a time."))
    elif stack.foreign_listing:
        message = "The package list is of another torch than the one that ran, or of several, so it was set aside."
        yield finding(
            "warning", "several-stacks", message, Fix("List the packages of the right Python:", "python -m pip list")
        )


def _probes(stack: Stack, explained: bool) -> Findings:
    for probe in stack.probes.values():
        fix = Fix("Run that step alone in the same environment to see its whole output.")
        if probe.name == "all_reduce":
            fix = Fix(
                "Run a job with NCCL_DEBUG=INFO. If this mends it, PCIe ACS or the IOMMU blocks the link:",
                "export NCCL_P2P_DISABLE=1",
            )
        elif probe.name == "import":
            fix = Fix("Check the installation:", f"{pip(stack)} check")
        if probe.outcome == "timed-out":
            message = (
                f"The {probe.name} probe {probe.detail}. A slow disk can cause that too; --time-limit allows more."
            )
            yield finding("warning", "probe-timed-out", message, fix)
        elif probe.outcome != "passed" and _found_it_taken(probe, stack):
            message = f"The {probe.name} probe found the GPU full or taken, so it shows nothing about the stack."
            yield finding("warning", "gpu-busy", message, Fix("See who holds the memory:", "nvidia-smi"))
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
        yield finding("warning", "gpus-hidden", message, Fix("Unless that is meant:", "unset CUDA_VISIBLE_DEVICES"))
    elif stack.seen("no_driver_listed") and not stack.shows_gpu:
        message = f"{evidence}, and the report found no driver. That is right only where there is no NVIDIA GPU."
        yield finding("warning", "no-driver", message, INSTALL_DRIVER)
    elif stack.cuda_available:
        message = f"{evidence}, although CUDA starts for torch. Some process or library of the job saw no GPU."
        yield finding("warning", "cuda-unavailable", message, Fix("Check CUDA_VISIBLE_DEVICES in the job itself."))
    elif stack.devices and not stack.contradictions:
        fix = Fix(
            "Check CUDA_VISIBLE_DEVICES. After a suspend or a driver update, reboot or reload the module:",
            "sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm",
        )
        yield finding("error", "cuda-unavailable", f"{evidence}, although a GPU is listed. No cause is shown.", fix)
    else:
        yield finding(
            "warning",
            "cuda-unavailable",
            f"{evidence}, and no cause is shown.",
            Fix("See whether the driver finds a GPU:", "nvidia-smi"),
        )


def _hides_every_gpu(visible: str, stack: Stack) -> bool:
    """CUDA stops reading the list at its first invalid entry."""
    first = visible.partition(",")[0].strip()
    if first.isdecimal():
        return bool(stack.devices) and first not in map(str, stack.devices)
    return not first.startswith(("GPU-", "MIG-"))


RULES: tuple[Rule, ...] = (_explain,)
