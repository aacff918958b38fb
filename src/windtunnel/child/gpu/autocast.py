"""CUDA's autocast, rebuilt on our backend from the lists in the header that ships with torch."""

import os
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..patches import replace
from .backend import Operator, UnsupportedTorchError, implement, library, native, overload
from .memory import is_on_device

KEY = "AutocastPrivateUse1"
_KEYS = native.DispatchKeySet(getattr(native.DispatchKey, KEY))
_BCE_IS_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Use torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss, which are safe."
)


class _Cache(threading.local):
    """Weights are cast once in an autocast region, and their copies live until it ends."""

    def __init__(self) -> None:
        self.casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


_cache = _Cache()


def install() -> None:
    policies = {
        "LOWER_PRECISION_FP": _to_lower_precision,
        "FP32": _to_fp32,
        "FP32_SET_OPT_DTYPE": _with_fp32_result,
        "PROMOTE": _to_widest,
    }
    header = _read_header()
    for macro, policy in policies.items():
        for name in _listed(header, macro):
            implement(name, partial(_run, policy, overload(name)), KEY)
    implement("norm.Scalar", partial(_run, _norm, overload("norm.Scalar")), KEY)
    implement("norm.ScalarOpt_dim", partial(_run, _norm, overload("norm.ScalarOpt_dim")), KEY)
    implement("binary_cross_entropy", _refuse_bce, KEY)
    library("_").fallback(torch.library.fallthrough_kernel, KEY)
    _redirect_functions()


def cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list:
        return [cast(each, dtype) for each in value]
    if not _is_eligible(value) or value.dtype is dtype:
        return value
    is_weight = value.dtype is torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return _to(value, dtype)
    if id(value) not in _cache.casts:
        _cache.casts[id(value)] = value, _to(value, dtype)
    return _cache.casts[id(value)][1]


_to = native.TensorBase.to


def _run(policy: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with native._ExcludeDispatchKeyGuard(_KEYS), native.DisableTorchFunction():
        return policy(op, args, kwargs)


def _cast_all(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    # Last first, as GCC evaluates arguments in torch's wheels. The order decides which block each copy gets.
    return op._op(*[cast(each, dtype) for each in reversed(args)][::-1], **kwargs)


def _to_lower_precision(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _cast_all(op, args, kwargs, torch.get_autocast_dtype("cuda"))


def _to_fp32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _cast_all(op, args, kwargs, torch.float32)


def _to_widest(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_fp32 = any(_is_eligible(each) and each.dtype is torch.float32 for each in args)
    return _cast_all(op, args, kwargs, torch.float32 if has_fp32 else torch.get_autocast_dtype("cuda"))


def _with_fp32_result(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = Operator.of(op).bind(args, kwargs)
    if _is_eligible(args[0]) and named["dtype"] is None:
        return op._op(*args, **{**kwargs, "dtype": torch.float32})
    return op._op(*args, **kwargs)


def _norm(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = torch.float32 if _is_eligible(args[0]) else args[0].dtype
    return op.overloadpacket(*Operator.of(op).bind(args, kwargs).values(), dtype=dtype)


def _refuse_bce(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(_BCE_IS_UNSAFE)


def _is_eligible(value: Any) -> bool:
    return is_on_device(value) and value.is_floating_point() and value.dtype is not torch.float64


def _read_header() -> str:
    """conda-forge's torch keeps its headers in the environment's own `include`."""
    paths = [os.path.join(root, "include", "ATen", "autocast_mode.h") for root in (torch.__path__[0], sys.base_prefix)]
    for path in filter(os.path.isfile, paths):
        with open(path, encoding="utf-8") as file:
            return file.read()
    raise UnsupportedTorchError(f"it was installed without {paths[0]}")


def _listed(header: str, macro: str) -> list[str]:
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", header)
    if body is None:
        raise UnsupportedTorchError(f"its autocast lists lack {macro}")
    return [re.sub(r",\s*", ".", entry) for entry in re.findall(r"_\(([\w, ]+)\)", body[1])]


def _redirect_functions() -> None:
    """The older forms name no device, and mean the real CUDA backend. The cache is ours too."""
    is_enabled, set_enabled, clear = torch.is_autocast_enabled, torch.set_autocast_enabled, torch.clear_autocast_cache

    def clear_cache() -> None:
        _cache.casts.clear()
        clear()

    replacements = {
        "is_autocast_enabled": lambda device_type="cuda": is_enabled(device_type),
        "set_autocast_enabled": lambda *args: set_enabled(*("cuda", *args)[-2:]),
        "get_autocast_gpu_dtype": lambda: torch.get_autocast_dtype("cuda"),
        "set_autocast_gpu_dtype": lambda dtype: torch.set_autocast_dtype("cuda", dtype),
        "clear_autocast_cache": clear_cache,
    }
    for name, function in replacements.items():
        replace(torch, name, function)
    torch.jit._builtins._register_builtin(torch.is_autocast_enabled, "aten::is_autocast_enabled")
