"""Compiled extensions that take tensors through pybind11, such as apex's and those of `cpp_extension.load`.

What they do through torch is seen. Their own kernels are not, and one that checks for a real CUDA tensor cannot run.
"""

import ctypes
import os
import re
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from ...core.trace.notes import UnseenKernel
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import is_on_device
from ..gpu.operators import tensors_in
from ..patches import Function, wrap

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_WANTS_A_REAL_CARD = re.compile(r"cuda|\bgpu\b|nvidia", re.IGNORECASE)


def install(gpu: VirtualGpu) -> None:
    wrap(ExtensionFileLoader, "exec_module", partial(_load, gpu))


def _load(gpu: VirtualGpu, original: Function, loader: ExtensionFileLoader, module: ModuleType) -> None:
    original(loader, module)
    if not loader.path.startswith(_TORCH_FOLDER) and _takes_tensors(loader.path):
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType):
                wrap(module, name, partial(_call, gpu, f"{module.__name__}.{name}"))


def _takes_tensors(path: str) -> bool:
    """Whether it is linked to torch's Python library: a symbol is also looked for in what a library depends on."""
    try:
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:
        return False


def _call(gpu: VirtualGpu, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_on_device, tensors_in((args, kwargs)))):
        return original(*args, **kwargs)
    gpu.note(UnseenKernel("extension", name))
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _WANTS_A_REAL_CARD.search(str(error)):
            raise
        gpu.give_up(
            f"It calls {name}, a compiled extension that needs a real card, so its outputs are unknown. Switch to the "
            "library's plain PyTorch path, or wrap the call in torch.library.custom_op with a register_fake."
        )
