"""Replacing a library's function so that the script cannot tell."""

import functools
import gc
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str, around: Function) -> None:
    """Make `owner.name(...)` call `around(original, ...)`, where this version of the library has that name.

    `name` may be dotted, as in "Class.method".
    """
    *path, name = name.split(".")
    for part in path:
        owner = getattr(owner, part, None)
    if (original := getattr(owner, name, None)) is not None:
        setattr(owner, name, _wrapped(original, around))


def wrap_native(kind: type, name: str, around: Function) -> None:
    """As `wrap`, for a method or class method of a type written in C, which refuses `setattr`."""
    import ctypes

    original = vars(kind)[name]

    def on_class(owner: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, owner, *args, **kwargs)

    is_method = isinstance(original, (FunctionType, MethodDescriptorType))
    gc.get_referents(vars(kind))[0][name] = _wrapped(original, around) if is_method else classmethod(on_class)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _wrapped(original: Function, around: Function) -> Function:
    if not isinstance(original, (FunctionType, MethodDescriptorType)):
        return StandIn(original, around)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return wrapper


class StandIn:
    """In place of a built-in function or type. Unlike a Python function, it does not become a method in a class."""

    def __init__(self, original: Function, around: Function) -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = getattr(original, "__module__", None) or __name__
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)  # type: ignore[arg-type]

    def __mro_entries__(self, bases: object) -> tuple[Function]:
        return (self.__wrapped__,)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        import pkgutil

        module = "os" if self.__module__ == "posix" else self.__module__
        return pkgutil.resolve_name, (f"{module}:{self.__wrapped__.__name__}",)

    def __eq__(self, other: object) -> bool:
        # So that `os.stat in os.supports_dir_fd` still holds.
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)
