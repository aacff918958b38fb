"""TensorFlow, which takes CUDA and cuDNN from the system unless it was installed with its `and-cuda` extra."""

from windtunnel.core.results.common import Severity
from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.rules.driver import describe_driver, update_driver
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import dotted, series
from windtunnel.diagnose.doctor.wheels import driver_runs, pip

# Source: tensorflow.org/install/pip.
_BRINGS_CUDA_SINCE = (2, 14)
_LAST_FOR_WINDOWS_GPUS = (2, 10)


def _finds_its_libraries(stack: Stack) -> Findings:
    version = stack.packages.get("tensorflow-gpu") or stack.packages.get("tensorflow")
    build = tables.tensorflow_build(version) if version else None
    needs = f"TensorFlow {version} is built for CUDA {dotted(build[0])} and cuDNN {dotted(build[1])}" if build else ""
    if version and build and series(version) < _BRINGS_CUDA_SINCE:
        fix = f"Install those:\nconda install -c conda-forge cudatoolkit={dotted(build[0])} cudnn={build[1][0]}"
    else:
        pin = f"=={version.public}" if version else ""
        fix = f'Let pip bring the matching libraries:\n{pip(stack)} install "tensorflow[and-cuda]{pin}"'
    # Without a GPU, TensorFlow complains of libraries too. It gives up on "some GPU libraries" only if it found one.
    if seen := stack.seen("tensorflow_missing_library", "tensorflow_skipped_gpu"):
        message = f"TensorFlow says {seen}, and runs on the CPU.{f' {needs}.' if needs else ''}"
        if stack.cuda_available:  # A torch job often imports TensorFlow only for TensorBoard.
            message += " torch has the GPU, so this matters only if the job computes with TensorFlow."
        is_fault = stack.seen("tensorflow_skipped_gpu") and not stack.cuda_available
        yield finding("error" if is_fault else "warning", "tensorflow-cuda-mismatch", message, fix)
    if not version or not build:
        return
    severity: Severity = "error" if stack.source == "planned" else "warning"
    has_wheels = f"nvidia-cuda-runtime-cu{build[0][0]}" in stack.packages or "cudatoolkit" in stack.packages
    if stack.platform == "windows" and series(version) > _LAST_FOR_WINDOWS_GPUS:
        message = (
            f"TensorFlow {version} cannot use a GPU on native Windows; {dotted(_LAST_FOR_WINDOWS_GPUS)} was the last."
        )
        yield finding("warning", "tensorflow-cuda-mismatch", message, "Run it under WSL 2:\nwsl --install")
    elif driver_runs(stack, build[0]) is False:
        message = f"{needs}, which {describe_driver(stack)} cannot run."
        yield finding(severity, "driver-too-old", message, update_driver(stack, tables.oldest_driver(build[0])))
    elif not seen and stack.nvcc and stack.nvcc[0] != build[0][0] and not has_wheels:
        yield finding(
            "warning", "tensorflow-cuda-mismatch", f"{needs}, and the system has CUDA {dotted(stack.nvcc)}.", fix
        )
    elif not seen:
        yield finding("info", "tensorflow-build", f"{needs}.")


RULES: tuple[Rule, ...] = (_finds_its_libraries,)
