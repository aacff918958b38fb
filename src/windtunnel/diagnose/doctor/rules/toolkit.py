"""The system's CUDA toolkit. It matters only for compiling extensions."""

from windtunnel.diagnose.doctor.images import parse_image
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.toolkit import packages_that_compile, toolkit_steps
from windtunnel.diagnose.doctor.versions import dotted


def _fix(stack: Stack) -> str:
    if stack.torch_cuda is None:
        return (
            "Install the CUDA toolkit of the version that this prints, and point CUDA_HOME at it:\n"
            'python -c "import torch; print(torch.version.cuda)"'
        )
    if stack.image:
        return f"Build on a devel image of CUDA {dotted(stack.torch_cuda)}."
    return "\n".join(
        [
            f"Install the toolkit of CUDA {dotted(stack.torch_cuda)}, from NVIDIA's repository:",
            *toolkit_steps(stack, stack.torch_cuda),
        ]
    )


def _matches_torch(stack: Stack) -> Findings:
    nvcc, cuda = stack.nvcc, stack.torch_cuda
    versions = f"nvcc is {dotted(nvcc)}, and torch is built with CUDA {dotted(cuda)}." if nvcc and cuda else ""
    if seen := stack.seen("nvcc_refused"):
        yield finding("error", "nvcc-mismatch", f"The build was refused: {versions or f'{seen}.'}", _fix(stack))
    elif seen := stack.seen("nvcc_too_old"):
        message = f"The build says {seen}: nvcc is of the wrong generation for what is being built. {versions}"
        yield finding("error", "nvcc-mismatch", message.rstrip(), _fix(stack))
    elif nvcc and cuda and nvcc[0] != cuda[0]:
        compiling = packages_that_compile(stack) if stack.source == "planned" else []
        effect = f"Building {compiling[0]} fails." if compiling else "torch runs, but building an extension would fail."
        yield finding("error" if compiling else "warning", "nvcc-mismatch", f"{versions} {effect}", _fix(stack))
    elif nvcc and cuda and nvcc != cuda:
        yield finding("info", "nvcc-mismatch", f"{versions} torch brings its own runtime, and a build only warns.")


def _is_there(stack: Stack) -> Findings:
    if seen := stack.seen("nvcc_missing"):
        yield finding("error", "nvcc-missing", f"The build says {seen}: it needs nvcc, which wheels lack.", _fix(stack))
    elif stack.source == "planned" and parse_image(stack.image) and not stack.nvcc:
        for name in packages_that_compile(stack):
            yield finding(
                "warning", "nvcc-missing", f"Installing {name} needs nvcc, and {stack.image} has none.", _fix(stack)
            )


RULES: tuple[Rule, ...] = (_matches_torch, _is_there)
