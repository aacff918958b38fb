"""Works out, once for each distinct call, what an operator returns, allocates and costs."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...core.trace.notes import UnseenKernel
from ...core.trace.shared import Kernel, TensorSpec
from .backend import aten
from .contents import is_small
from .describe import count_flops, describe_backend, describe_switches
from .gpu import VirtualGpu
from .memory import extent
from .operators import Operator, map_tensors, tensors_in
from .refusals import refuse_as_cuda_would
from .scratch import Scratch, scratch_for
from .shapes import SHAPES

_MOST_BYTES_ON_HOST = 256 << 20


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    results: tuple[Any, ...]
    """One for each of the operator's results: a Layout, a list of them, or a plain value."""
    resizes: dict[int, Layout]
    """The written tensors that must first take another shape, by their order among those written."""
    scratch: Scratch | None
    is_small: bool
    """Whether the values of all that it makes could be kept."""
    makes_floats: bool
    makes_one_number: bool


def make_plan(
    gpu: VirtualGpu, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any = None
) -> Plan:
    """`results` are given by a caller that knows their shapes, because those depend on values."""
    named = operator.bind(args, kwargs)
    refuse_as_cuda_would(gpu.card, operator, named)
    meta = map_tensors(_to_meta, (args, kwargs), "meta")
    after = operator.bind(*meta)
    if results is None:
        results = _find_results(gpu, operator, meta, (args, kwargs))
    results = tuple(results) if len(operator.returned) > 1 else (results,)[: len(operator.returned)]
    after.update({name: each for name, each in zip(operator.returned, results, strict=True) if name})
    fresh = tuple(None if name else each for name, each in zip(operator.returned, results, strict=True))
    written = list(zip(operator.written_in(named), operator.written_in(after), strict=True))
    outputs = [*tensors_in(fresh), *(new for _, new in written)]
    call = SimpleNamespace(**after, outputs=outputs)
    return Plan(
        kernel=_describe(gpu, operator, named, call, count_flops(operator, meta, results)),
        results=map_tensors(layout_of, fresh),
        resizes={n: layout_of(new) for n, (old, new) in enumerate(written) if old.shape != new.shape},
        scratch=scratch_for(gpu.card, operator, call),
        is_small=all(is_small(each.nbytes, each.dtype) for each in outputs),
        makes_one_number=[each.numel() for each in outputs] == [1],
        makes_floats=any(each.is_floating_point() or each.is_complex() for each in outputs),
    )


def layout_of(tensor: torch.Tensor) -> Layout:
    """A kernel's output is dense, even where the meta function that stands for it returns a view."""
    if not aten.is_non_overlapping_and_dense(tensor):
        tensor = torch.empty_like(tensor, device="meta")
    size_bytes = extent(tensor.shape, tensor.stride()) * tensor.itemsize
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, size_bytes)


def run_on_host(gpu: VirtualGpu, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the CPU's kernel on stand-ins, for an operator whose shapes nothing else can tell."""
    if sum(each.nbytes for each in tensors_in((args, kwargs))) > _MOST_BYTES_ON_HOST:
        gpu.give_up(f"The shapes that {operator.op} gives are known only by running it, and its inputs are too large.")
    host_args, host_kwargs = map_tensors(
        lambda each: each if each.is_cpu else gpu.guesser.stand_in(each).clone(), (args, kwargs), "cpu"
    )
    try:
        return operator.run(host_args, host_kwargs)
    except NotImplementedError:
        gpu.give_up(f"{operator.op} has no meta kernel and cannot run on the CPU, so its shapes are unknown.")


def _find_results(gpu: VirtualGpu, operator: Operator, meta: Any, real: Any) -> Any:
    if not operator.returned and not operator.outs:
        return None
    if shapes := SHAPES.get(operator.name):
        return shapes(SimpleNamespace(**operator.bind(*meta)))
    try:
        return operator.run(*meta)
    except RuntimeError as error:
        if not isinstance(error, NotImplementedError) and not _needs_values(str(error)):
            raise RuntimeError(str(error)) from None  # Without the meta function's frames, which CUDA would not show.
    return run_on_host(gpu, operator, *real)


def _needs_values(message: str) -> bool:
    return any(words in message for words in ("meta tensor", "Meta tensor", "no fake impl", "get_ctx", "data-depend"))


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _describe(gpu: VirtualGpu, operator: Operator, named: dict[str, Any], call: Any, flops: int) -> Kernel:
    backend, refused = describe_backend(gpu, operator, call)
    is_custom = operator.op.namespace != "aten"
    if is_custom:
        gpu.note(UnseenKernel("opaque", operator.op.name()))
    return Kernel(
        operator=operator.op.name(),
        arguments={name: _plain(value) for name, value in named.items() if name not in operator.outs},
        outputs=[_spec(tuple(each.shape), each.stride(), each.dtype, True) for each in call.outputs],
        flops=flops,
        backend=backend,
        refused=refused,
        switches=describe_switches(operator),
        kind="opaque" if is_custom else "plain",
    )


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _spec(tuple(value.shape), value.stride(), value.dtype, not value.is_cpu)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return "generator" if isinstance(value, torch._C.Generator) else str(value).removeprefix("torch.")


@functools.cache
def _spec(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, on_device: bool) -> TensorSpec:
    return TensorSpec(list(shape), list(stride), str(dtype).removeprefix("torch."), dtype.itemsize, on_device)
