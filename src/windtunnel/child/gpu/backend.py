"""Registers torch's spare backend, PrivateUse1, under the name `cuda`."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..patches import registry, replace

KEY = "PrivateUse1"
AUTOGRAD_KEY = "AutogradPrivateUse1"
DEVICE_TYPE: Any = torch._C._autograd.DeviceType.PrivateUse1
aten: Any = torch.ops.aten
native: Any = torch._C
"""`torch._C` without its type stubs, which lack much that we read and replace."""

pending_errors: list[BaseException] = []
device_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By their C++ object, since a generator reaches a kernel in a new Python object."""
_libraries: dict[str, torch.library.Library] = {}
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred


class UnsupportedTorchError(Exception):
    """This torch lacks something that the virtual GPU is built on."""


class _DeviceGuard(native._acc.DeviceGuard):  # type: ignore[misc]
    def type_(self) -> Any:
        # Autograd asks this from a destructor. If a backward hook has raised, its error is still pending then, and
        # C++ would abort the process. So the error is taken here, and raised again when backward returns.
        try:
            _raise_pending_error()
        except BaseException as error:
            pending_errors.append(error.__cause__ or error if isinstance(error, SystemError) else error)
        return DEVICE_TYPE


class _Hooks(native._acc.PrivateUse1Hooks):  # type: ignore[misc]
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, index: int) -> bool:
        return True


def register_backend() -> torch.device:
    """Make "cuda" mean our backend, in every thread and in C++ too, and return its one device."""
    # torch keeps the name "cuda" for its own backend, but lower-cases a registered name before it parses or prints one.
    try:
        native._rename_privateuse1_backend("CUDA")
    except RuntimeError as error:
        raise UnsupportedTorchError(str(error)) from None
    if native._acc.create_empty_tensor((), torch.uint8).device != torch.device("cuda", 0):
        raise UnsupportedTorchError("it does not let a backend answer to the name cuda")
    native._acc.register_python_privateuseone_hook(_Hooks())
    native._acc.register_python_privateuseone_device_guard(_DeviceGuard())
    # Otherwise torch's Python code takes cuda for a third party's device: autocast demands a module, and so on.
    replace(native, "_get_privateuse1_backend_name", lambda: "privateuseone")
    return torch.device("cuda", 0)


def overload(name: str) -> Any:
    """The aten operator of a name such as `add.Tensor`, or None where this torch lacks it."""
    base, _, suffix = name.partition(".")
    return getattr(getattr(aten, base, None), suffix or "default", None)


def library(namespace: str = "aten") -> torch.library.Library:
    """Registrations last only as long as their library, so these are kept for good."""
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def implement(name: str, kernel: Callable[..., Any], *keys: str) -> None:
    """Give an aten operator a kernel, for our backend unless other dispatch keys are named."""
    if overload(name) is None:
        registry.miss(f"aten::{name}", required=False)
        return
    for key in keys or (KEY,):
        library().m.impl(name, key, kernel, False)  # type: ignore[union-attr]


def replace_composite(name: str, function: Callable[..., Any]) -> None:
    """Decompose an operator our way. Autograd follows what the function calls, and inference mode skips its key."""
    implement(name, function, AUTOGRAD_KEY, KEY)


def on_cpu_kernel(op: Any, key: str = "CPU") -> Callable[..., Any]:
    """The operator's CPU kernel, for those that only touch sizes and strides."""
    keys = native.DispatchKeySet(getattr(native.DispatchKey, key))
    redispatch = op._handle.redispatch_boxed
    return lambda *args, **kwargs: redispatch(keys, *args, **kwargs)
