"""Whether a system CUDA toolkit is needed at all, and how to install one."""

from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import Pair, dotted

_COMPILING_PACKAGES = ("flash-attn", "deepspeed")


def packages_that_compile(stack: Stack) -> list[str]:
    return [name for name in _COMPILING_PACKAGES if name in stack.requested_packages]


def toolkit_steps(stack: Stack, cuda: Pair) -> list[str]:
    """Commands. They install the toolkit alone: the package `cuda` would also replace the driver, and break WSL."""
    if stack.platform == "windows":
        return [
            f"winget install Nvidia.CUDA --version {dotted(cuda)}",
            rf'setx CUDA_HOME "C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{dotted(cuda)}"',
        ]
    return [
        f"sudo apt install cuda-toolkit-{cuda[0]}-{cuda[1]}",
        f"export CUDA_HOME=/usr/local/cuda-{dotted(cuda)}",
        'export PATH="$CUDA_HOME/bin:$PATH"',
    ]
