"""The one kernel that stands for all of CUDA's: it allocates the outputs and records the launch."""

import threading
from typing import Any

import torch

from ...core.trace.entries import Launch
from ...core.trace.shared import Context
from .backend import device_generators, native, on_cpu_kernel
from .describe import switch_reader
from .gpu import VirtualGpu
from .operators import Operator, tensors_in
from .plan import Layout, Plan, make_plan
from .propagation import MAKE_VALUES, propagate
from .refusals.values import ASSERTING, check_values
from .scratch import Scratch, cublas_workspace_bytes
from .storage import resize

_Tensor = torch.Tensor
_LAUNCHES_BETWEEN_CHECKS = 1 << 14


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
        gpu.launches += 1
        if not gpu.launches % _LAUNCHES_BETWEEN_CHECKS:
            gpu.many_launches.emit()
        gpu.trace.add(Launch(context, plan.kernel))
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
