"""Dtypes that a kernel lacks or will not mix. The lists follow the dtypes that torch's own tests give for CUDA."""

import math
import re
from typing import Any

import torch

from ..operators import Named, Operator, map_tensors, tensors_in

_MATMUL_OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2", "self"),
    "_addmm_activation": ("mat1", "mat2", "self"),
    "baddbmm": ("batch1", "batch2", "self"),
    "addbmm": ("batch1", "batch2", "self"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
}
_SAME_DTYPE = {
    "convolution": ("input", "weight", "bias"),
    "native_layer_norm": ("input", "weight", "bias"),
    "native_group_norm": ("input", "weight", "bias"),
    "_cudnn_rnn": ("input", "weight", "hx", "cx"),
    "grid_sampler_2d": ("input", "grid"),
    "grid_sampler_3d": ("input", "grid"),
    "huber_loss_backward": ("self", "target"),
    "binary_cross_entropy": ("self", "target"),
    "nll_loss_forward": ("self", "weight"),
    "nll_loss2d_forward": ("self", "weight"),
}
_ONLY_FLOATS = re.compile(
    r"_(log_)?softmax|_?(adaptive_|fractional_)?(avg|max)_(un)?pool\dd(_with_indices)?|_?upsample_\w*(linear|cubic).*"
    r"|uniform|multinomial|std|var|glu|log_sigmoid_forward|multi_margin_loss"
)
_NO_HALVES = re.compile(
    r"_?linalg_(cholesky|det|eig|householder|ldl|lstsq|lu|qr|slogdet|solve|svd).*|cholesky.*|geqrf|ormqr"
    r"|triangular_solve|_[cp]dist_forward|_ctc_loss|polar"
)
_HALVES = (torch.float16, torch.bfloat16)
_LACKING = {
    "_amp_foreach_non_finite_check_and_unscale": (torch.bfloat16,),  # `GradScaler` on a model in bf16.
    **dict.fromkeys(("argmax", "argmin", "topk", "kthvalue", "median"), (torch.bool,)),
    **dict.fromkeys(("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"), (torch.bool, torch.int64)),
}
_INDEX_SOURCES = {"_index_put_impl": "values", "index_add": "source", "index_copy": "source"}
# The CPU lacks some kernels for narrow floats that CUDA has. Its other complaints about dtypes hold for both.
_HOLDS_FOR_CUDA = re.compile(
    r"not implemented for '(Bool|Byte|Char|Short|Int|Long|Float|Double)'|can't be cast|bool tensor|Boolean inputs"
    r"|expected dtype"
)
_DTYPE_NAMES = {
    torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float", torch.float64: "Double",
    torch.bool: "Bool", torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int",
    torch.int64: "Long",
}  # fmt: skip


def check_dtypes(operator: Operator, named: Named) -> None:
    family = operator.family
    if operator.op.namespace != "aten" or (first := next(tensors_in(named), None)) is None:
        return
    if _lacks(family, first.dtype):
        raise _not_implemented(family, first.dtype)
    _check_same_dtype(family, named)
    _check_masks_and_indices(family, named)
    if family in ("fill", "masked_fill", "index_fill"):
        _check_overflow(first.dtype, named["value"])
    if family.startswith("_foreach_") and operator.written == ["self"]:
        for one in _one_of_each_kind(named):
            _try_on_host(operator, one)
    elif operator.is_pointwise and not operator.outs:
        _try_on_host(operator, named)


def _lacks(family: str, dtype: torch.dtype) -> bool:
    if dtype in _LACKING.get(family, ()):
        return True
    if dtype in _HALVES:
        return bool(_NO_HALVES.fullmatch(family))
    return not _is_inexact(dtype) and bool(_ONLY_FLOATS.fullmatch(family))


def _check_same_dtype(family: str, named: Named) -> None:
    names = _MATMUL_OPERANDS.get(family) or _SAME_DTYPE.get(family, ())
    names = names[:2] if named.get("out_dtype") else names
    dtypes = [each.dtype for each in tensors_in([named[name] for name in names])]
    if not dtypes:
        return
    first, *others = dtypes
    if wrong := next((dtype for dtype in others if dtype != first), None):
        raise RuntimeError(_mixed_dtypes_message(family, _name(first), _name(wrong)))
    if not _is_inexact(first) or first.itemsize == 1:  # fp8 goes through `_scaled_mm`.
        raise _not_implemented(family, first)


def _mixed_dtypes_message(family: str, first: str, wrong: str) -> str:
    if family in ("mm", "addmm"):
        return f"mat1 and mat2 must have the same dtype, but got {first} and {wrong}"
    if family == "convolution":
        return f"Input type (torch.cuda.{first}Tensor) and weight type (torch.cuda.{wrong}Tensor) should be the same"
    return f"expected scalar type {first} but found {wrong}"


def _check_masks_and_indices(family: str, named: Named) -> None:
    if family == "masked_fill" and named["mask"].dtype is not torch.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got dtype {_name(named['mask'].dtype)}")
    if family == "index_select" and named["index"].dtype not in (torch.int32, torch.int64):
        raise RuntimeError("index_select(): Expected dtype int32 or int64 for index")
    if family in _INDEX_SOURCES and (source := named[_INDEX_SOURCES[family]]).dtype != named["self"].dtype:
        dtypes = f"{_name(named['self'].dtype)} for the destination and {_name(source.dtype)} for the source"
        raise RuntimeError(f"{family} requires the source and destination dtypes match, got {dtypes}.")
    if family in ("nll_loss_forward", "nll_loss2d_forward") and named["target"].dtype not in (torch.int64, torch.uint8):
        raise _not_implemented(family, named["target"].dtype)


def _check_overflow(dtype: torch.dtype, value: Any) -> None:
    if dtype in _HALVES and isinstance(value, int | float) and torch.finfo(dtype).max < abs(value) < math.inf:
        raise RuntimeError(f"value cannot be converted to type c10::{_name(dtype)} without overflow")


def _one_of_each_kind(named: Named) -> list[Named]:
    """A `_foreach_` call, cut down to one element for each mix of dtypes in it."""
    lists = {name: value for name, value in named.items() if isinstance(value, list)}
    rows = {tuple(getattr(each, "dtype", None) for each in row): row for row in zip(*lists.values(), strict=False)}
    return [named | {name: [each] for name, each in zip(lists, row, strict=True)} for row in rows.values()]


def _try_on_host(operator: Operator, named: Named) -> None:
    """Both devices share the code that promotes and checks an elementwise kernel's dtypes, so one element tells."""
    dtypes = {each.dtype for each in tensors_in(named)}
    if len(dtypes) == 1 and dtypes.pop().is_floating_point and "bitwise" not in operator.name:
        return
    small = map_tensors(lambda each: torch.ones([1][: each.dim()], dtype=each.dtype, device="cpu"), named)
    try:
        operator.run(*operator.unbind(small))
    except RuntimeError as error:
        if _HOLDS_FOR_CUDA.search(str(error)):
            raise type(error)(str(error).replace("_cpu", "_cuda")) from None


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _not_implemented(family: str, dtype: torch.dtype) -> Exception:
    return NotImplementedError(f"\"{family}_cuda\" not implemented for '{_name(dtype)}'")


def _name(dtype: Any) -> str:
    return _DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))
