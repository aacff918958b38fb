"""Operators whose result on the host, or whose shape, depends on values. Each makes the host wait for the device.

With known values they are exact. Otherwise a shape is guessed as large as it could be, and the guess is recorded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...core.trace.causes import SyncCause
from .backend import aten, implement, native, overload, tensors_in
from .gpu import VirtualGpu
from .kernels import VirtualKernel
from .memory import buffer_of
from .plan import make_plan, run_on_host
from .values import Values, is_health_check, known_values

_MASKS = (torch.bool, torch.uint8)
Largest = Callable[[VirtualGpu, dict[str, Any]], Any]


def install(gpu: VirtualGpu) -> None:
    implement("_local_scalar_dense", partial(_item, gpu))
    implement("equal", _equal)
    implement("masked_select", _masked_select)
    implement("index.Tensor", partial(_index, VirtualKernel(gpu, aten.index.Tensor)))
    implement("_index_put_impl_", partial(_index_put, VirtualKernel(gpu, aten._index_put_impl_.default)))
    for name in ("nonzero", "masked_select"):
        implement(f"{name}.out", partial(_into_out, overload(name)))
    for name, largest in _LARGEST.items():
        implement(name, partial(sized_by_values, VirtualKernel(gpu, overload(name)), largest))
    for name in ("_assert_async", "_assert_async.msg"):
        implement(name, _assert)
    implement("_ctc_loss.Tensor", lambda *a, **k: aten._ctc_loss.default(*a[:2], *_as_lists(a[2:4]), *a[4:], **k))
    implement(
        "_ctc_loss_backward.Tensor",
        lambda *a, **k: aten._ctc_loss_backward.default(*a[:3], *_as_lists(a[3:5]), *a[5:], **k),
    )


def sized_by_values(kernel: VirtualKernel, largest: Largest | None, /, *args: Any, **kwargs: Any) -> Any:
    gpu, operator = kernel.gpu, kernel.operator
    with native.DisableTorchFunction():
        named = operator.bind(args, kwargs)
        if named.get("output_size") is not None:
            return kernel(*args, **kwargs)
        inputs = [each for each in tensors_in(named) if not each.is_cpu]
        # The weights of a `bincount` have no say in its shape.
        contents = [buffer_of(each).content for each in (inputs[:1] if largest else inputs)]
        has_values = all(isinstance(each, Values) for each in contents)
        results = largest(gpu, named) if largest and not has_values else run_on_host(gpu, operator, args, kwargs)
        context = gpu.tracker.here()
        gpu.sync(context, f"{SyncCause.SIZE_OF}{operator.name}", stream=context.stream)
        if not has_values or any(each.guessed for each in contents):
            size = f"{operator.name} gives {list(next(tensors_in(results)).shape)}"
            gpu.guesser.record(context, "routing" if has_values else "shape", size, is_health_check(contents[0]))
        return kernel.launch(make_plan(gpu, operator, args, kwargs, results), args, kwargs, inputs)


def _item(gpu: VirtualGpu, tensor: torch.Tensor) -> Any:
    with native.DisableTorchFunction():
        context = gpu.tracker.here()
        gpu.sync(context, "item", stream=context.stream)
        gpu.guesser.was_read(tensor, context)
        value = gpu.guesser.typical(tensor)
        if tensor.is_floating_point() or tensor.is_complex():
            return value * 1.0
        return bool(value) if tensor.dtype is torch.bool else int(value)


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and (not one.numel() or bool((one == other).all()))


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    tensor, mask = torch.broadcast_tensors(*torch.atleast_1d(tensor, mask))
    return aten.index(tensor, [mask])  # type: ignore[no-any-return]


def _index(kernel: VirtualKernel, tensor: torch.Tensor, indices: list[Any]) -> Any:
    return kernel(tensor, _without_masks(tensor, indices))


def _index_put(kernel: VirtualKernel, tensor: Any, indices: list[Any], values: Any, *flags: bool, **named: bool) -> Any:
    given = [each for each in indices if each is not None]
    accumulates = flags[0] if flags else named.get("accumulate")
    # `x[mask] = 0` is a fill. Its value would be on the host on CUDA, and C++ has put it on the device for us.
    value = known_values(values) if values.numel() == 1 else None
    if (
        value is not None
        and len(given) == 1
        and given[0].dtype in _MASKS
        and not accumulates
        and given[0].device == tensor.device
    ):
        _check_mask(tensor, given[0], skipped := next(n for n, each in enumerate(indices) if each is not None))
        mask = given[0][(..., *[None] * (tensor.dim() - skipped - given[0].dim()))]
        return tensor.masked_fill_(mask.bool(), value.item())
    return kernel(tensor, _without_masks(tensor, indices), values, *flags, **named)


def _without_masks(tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
    expanded: list[Any] = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            _check_mask(tensor, index, len(expanded))
            expanded += index.nonzero().unbind(1)
        else:
            expanded.append(index)
    return expanded


def _check_mask(tensor: torch.Tensor, mask: torch.Tensor, dim: int) -> None:
    if mask.shape != tensor.shape[dim : dim + mask.dim()]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match "
            f"the shape of the indexed tensor {list(tensor.shape)} at index {dim}"
        )


def _into_out(functional: Any, *args: Any, out: torch.Tensor) -> torch.Tensor:
    result = functional(*args)
    return out.resize_(result.shape).copy_(result)


def _assert(condition: torch.Tensor, message: str = "") -> None:
    values = known_values(condition)
    if values is not None and not values:
        raise torch.AcceleratorError(f"CUDA error: device-side assert triggered {message}".rstrip())


def _as_lists(tensors: tuple[torch.Tensor, ...]) -> list[list[int]]:
    return [each.reshape(-1).tolist() for each in tensors]


def _longs(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int64, device="meta")


def _nonzero(gpu: VirtualGpu, named: dict[str, Any]) -> torch.Tensor:
    tensor = named["self"]
    is_none = is_health_check(buffer_of(tensor).content) and not gpu.guesser.typical(tensor)
    return _longs(tensor.dim(), 0 if is_none else tensor.numel()).t()


def _unique(gpu: VirtualGpu, named: dict[str, Any]) -> list[torch.Tensor]:
    tensor, dim = named["self"], named.get("dim")
    shape = [tensor.numel()] if dim is None else tensor.shape
    count = shape[dim or 0]
    inverse = _longs(*(tensor.shape if dim is None else [count])) if named["return_inverse"] else _longs(0)
    counts = [_longs(count if named["return_counts"] else 0)] if "return_counts" in named else []
    return [torch.empty(shape, dtype=tensor.dtype, device="meta"), inverse, *counts]


def _bincount(gpu: VirtualGpu, named: dict[str, Any]) -> torch.Tensor:
    counts, weights = _longs(max(named["minlength"], 1)), named["weights"]
    return counts if weights is None else counts.to(torch.float32 if weights.dtype is torch.float32 else torch.float64)


_LARGEST: dict[str, Largest] = {
    "nonzero": _nonzero,
    "bincount": _bincount,
    "repeat_interleave.Tensor": lambda gpu, named: torch.empty_like(named["repeats"], device="meta"),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"), _unique),
}
