"""The backend's kernels: one that stands for all of CUDA's, and those that only deal in memory."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from ...core.trace.shared import Context
from .backend import (
    AUTOGRAD_KEY,
    KEY,
    Operator,
    aten,
    device_generators,
    implement,
    native,
    on_cpu_kernel,
    overload,
    tensors_in,
)
from .gpu import VirtualGpu
from .memory import buffer_of, extent, set_storage
from .plan import Layout, Plan, make_plan, switch_reader
from .propagation import MAKE_VALUES, propagate
from .refusals import ASSERTING, check_ordinal, check_values
from .scratch import Scratch, cublas_workspace_bytes

# The one kernel that stands for all of CUDA's: it allocates the outputs and records the launch.

_Tensor = torch.Tensor


class VirtualKernel:
    def __init__(self, gpu: VirtualGpu, op: Any) -> None:
        self.gpu = gpu
        self.operator = operator = Operator(op)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._read_switches = switch_reader(operator)
        self._asserts = operator.family in ASSERTING
        self._makes_values = operator.family in MAKE_VALUES or bool(operator.overwritten and operator.family != "copy")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with native.DisableTorchFunction():
            inputs: list[torch.Tensor] = []
            key = (
                _signature(args, inputs),
                _signature(kwargs.values(), inputs) if kwargs else None,
                *kwargs,
                self._read_switches(),
                self.gpu.tracker.position.backend,
            )
            plan = self._plans.get(key)
            if plan is None:
                if self.operator.name.startswith("_foreach_") and _has_host_list(args):
                    return on_cpu_kernel(self.operator.op)(*args, **kwargs)  # One tensor at a time, as CUDA does.
                plan = self._plans[key] = make_plan(self.gpu, self.operator, args, kwargs)
            return self.launch(plan, args, kwargs, inputs)

    def launch(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        gpu, operator = self.gpu, self.operator
        context = gpu.tracker.here()
        has_content = self._makes_values or plan.makes_one_number or not plan.makes_floats or not inputs
        for each in inputs:
            if each.untyped_storage().buffer.content is not None:  # type: ignore[attr-defined]
                has_content = True
                break
        named = operator.bind(args, kwargs) if has_content or operator.written else {}
        if has_content and self._asserts:
            check_values(operator.family, named)
        for position, layout in plan.resizes.items():
            resize(gpu, operator.written_in(named)[position], layout.shape, layout.stride)
        scratch = plan.scratch
        results = self._allocate_with(scratch, plan, context) if scratch else self._allocate(plan, context)
        gpu.launch(context, plan.kernel)
        if has_content:
            propagate(gpu, operator, plan, (args, kwargs), named, results)
        if operator.written:
            results = [named[name] if name else each for name, each in zip(operator.returned, results, strict=True)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _allocate(self, plan: Plan, context: Context) -> list[Any]:
        new_tensor: Any = self.gpu.memory.new_tensor
        results = []
        for each in plan.results:
            if type(each) is Layout:
                each = new_tensor(*each, context)
            elif type(each) in (list, tuple):
                each = [new_tensor(*layout, context) if layout else None for layout in each]
            results.append(each)
        return results

    def _allocate_with(self, scratch: Scratch, plan: Plan, context: Context) -> list[Any]:
        memory = self.gpu.memory
        held: list[int] = []
        try:
            held.extend(memory.reserve(size, context, "scratch") for size in scratch.copies)
            results = self._allocate(plan, context)
            held.extend(memory.reserve(size, context, "scratch") for size in scratch.buffers)
            held.extend(memory.reserve(size, context, "optional-scratch") for size in scratch.optional)
            if scratch.uses_cublas:
                self._take_cublas_workspace(context)
            return results
        finally:
            for number in reversed(held):
                memory.release(number)

    def _take_cublas_workspace(self, context: Context) -> None:
        """One for each thread and stream. On CUDA, backward has a thread of its own."""
        owner = None if context.phase in ("backward", "recompute") else threading.get_ident(), context.stream
        if owner not in self.gpu.workspaces:
            size_bytes = cublas_workspace_bytes(self.gpu.card, self.gpu.workspace_bytes)
            self.gpu.workspaces[owner] = self.gpu.memory.reserve(size_bytes, context, "workspace")


def _signature(values: Any, inputs: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that a plan depends on. The device tensors are gathered on the way."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, _Tensor):
            key += value.shape, value.stride(), value.dtype
            if value.is_cpu:
                key.append("host")
            else:
                inputs.append(value)
        elif (kind := type(value)) is list:
            key.append(_signature(value, inputs))
        elif isinstance(value, native.Generator):
            key.append(value._cdata in device_generators)
        else:
            key += kind, value  # The type too, since 1, 1.0 and True are equal and promote differently.
    return tuple(key)


def _has_host_list(args: tuple[Any, ...]) -> bool:
    return any(each.is_cpu for value in args if isinstance(value, list) for each in tensors_in(value))


# Making, resizing and re-pointing device tensors: the operators that deal in memory and launch nothing.

_SIZES_AND_STRIDES_ONLY = (
    "view", "view_as_real", "view_as_complex", "as_strided", "_reshape_alias", "unfold", "is_set_to",
    "set_.source_Storage", "set_.source_Tensor",
)  # fmt: skip


def install(gpu: VirtualGpu) -> None:
    for name in _SIZES_AND_STRIDES_ONLY:
        implement(name, on_cpu_kernel(overload(name)))
    implement("empty.memory_format", partial(empty, gpu))
    implement("empty_strided", partial(empty_strided, gpu))
    implement("resize_", partial(_resize, gpu))
    implement("set_", partial(_set_to_nothing, gpu))
    implement("set_.source_Storage_storage_offset", partial(_set_to_storage, gpu))
    implement("record_stream", lambda tensor, stream: gpu.memory.record_stream(buffer_of(tensor), stream.stream_id))
    implement("_efficientzerotensor", lambda size, **options: torch.zeros((), **options).expand(size))
    # `Module.cuda()` assigns `parameter.data`, which keeps tied weights, subclasses and an earlier optimizer's
    # references. C++ allows that between the CPU and CUDA, and would not between the CPU and our backend.
    implement("_has_compatible_shallow_copy_type", _may_share_data, KEY, AUTOGRAD_KEY)


def empty(gpu: VirtualGpu, size: Sequence[int], memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(gpu, size, _strides(tuple(size), memory_format), **options)


def empty_strided(
    gpu: VirtualGpu, size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **options: Any
) -> torch.Tensor:
    check_ordinal(device)
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    dtype = dtype or torch.get_default_dtype()
    size_bytes = extent(size, stride) * dtype.itemsize
    tensor = gpu.memory.new_tensor(size, stride, dtype, size_bytes, gpu.tracker.here())
    with native.DisableTorchFunction():
        buffer_of(tensor).content = gpu.contents.blank(size_bytes, dtype)
    return tensor


def resize(gpu: VirtualGpu, tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    return _set_to_storage(gpu, tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, stride)


@lru_cache(maxsize=4096)
def _strides(shape: tuple[int, ...], memory_format: Any) -> tuple[int, ...]:
    return aten.empty.memory_format(shape, device="meta", memory_format=memory_format).stride()  # type: ignore[no-any-return]


def _resize(gpu: VirtualGpu, tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    if tuple(size) == tensor.shape and memory_format is None:
        return tensor
    return resize(gpu, tensor, size, _strides(tuple(size), memory_format))


def _set_to_nothing(gpu: VirtualGpu, tensor: torch.Tensor) -> torch.Tensor:
    return _set_to_storage(gpu, tensor, gpu.memory.new_storage(0, gpu.tracker.here()), 0, [0])


def _set_to_storage(
    gpu: VirtualGpu, tensor: torch.Tensor, source: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    storage = getattr(source, "_untyped_storage", source)
    stride = stride or _strides(tuple(size), None)
    needed = extent(size, stride) and (offset + extent(size, stride)) * tensor.itemsize
    if storage.device == gpu.device and needed > storage.buffer.size_bytes:
        was_empty, context = not storage.buffer.size_bytes, gpu.tracker.here()
        if not gpu.memory.resize_storage(storage, needed, context):
            gpu.memory.resize_storage(storage, 0, context)
            storage = gpu.memory.new_storage(needed, context)
        storage.buffer.content = gpu.contents.blank(needed, tensor.dtype) if was_empty else None
    set_storage(tensor, storage, offset, size, stride)
    return tensor


def _may_share_data(one: torch.Tensor, other: torch.Tensor) -> bool:
    with native.DisableTorchFunction():
        keys = [native._dispatch_keys(each) for each in (one, other)]
        return (
            one.layout == other.layout
            and not any(each.has(native.DispatchKey.Meta) or each.has(native.DispatchKey.Python) for each in keys)
        ) or keys[0] == keys[1]
