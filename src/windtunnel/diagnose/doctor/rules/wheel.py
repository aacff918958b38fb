"""torch itself: whether it is there, and is a CUDA build."""

from dataclasses import replace

from windtunnel.diagnose.doctor.rules.common import Findings, Rule, by_the_tables, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.wheels import best_wheel, nearest_wheel, pip, reinstall_advice


def _is_installed(stack: Stack) -> Findings:
    if stack.seen("torch_absent") and stack.seen("isolated_build"):
        message = "A package imports torch as it builds, and pip builds it in a fresh environment that has none."
        fix = f"Install torch first, and let the build see it:\n{pip(stack)} install --no-build-isolation PACKAGE"
        yield finding("error", "torch-missing", message, fix)
    elif stack.seen("torch_absent"):
        fix = reinstall_advice(replace(stack, source="planned"), best_wheel(stack))
        yield finding("warning", "torch-missing", f"{stack.interpreter or 'That Python'} has no torch.", fix)


def _has_cuda(stack: Stack) -> Findings:
    name = f"torch {stack.torch}" if stack.torch else "torch"
    if stack.accelerator == "other":
        yield finding("info", "not-a-cuda-build", f"{name} is not a released CUDA build, so it is not judged.")
    elif seen := stack.seen("built_without_cuda"):
        yield finding("error", "cpu-only-wheel", f"{name} says {seen}.", _fix(stack))
    elif stack.accelerator == "cpu" and stack.shows_gpu:
        message = f"{name} was built without CUDA, so it cannot use the GPU that is here."
        yield finding(by_the_tables(stack), "cpu-only-wheel", message, _fix(stack))
    elif stack.accelerator == "cpu":
        no_gpu = stack.has_nvidia_hardware is False or stack.platform == "macos"
        message = f"{name} was built without CUDA. That is right only where there is no NVIDIA GPU."
        yield finding("info" if no_gpu else "warning", "cpu-only-wheel", message, None if no_gpu else _fix(stack))
    elif (
        stack.platform == "windows"
        and stack.torch
        and not (stack.accelerator or stack.torch.local or stack.cuda_available)
    ):
        message = f"{name} has no +cu tag. On Windows, the wheel on PyPI is built without CUDA."
        yield finding("warning", "cpu-only-wheel", message, _fix(stack))


def _fix(stack: Stack) -> str:
    if stack.platform == "macos":
        return 'A Mac has no CUDA. Use the device "mps" or "cpu".'
    return reinstall_advice(stack, nearest_wheel(stack))


RULES: tuple[Rule, ...] = (_is_installed, _has_cuda)
