"""Backward on the virtual GPU."""

import inspect
import sys
from functools import partial
from typing import Any

import torch

from ...core.trace.entries import BackwardBegins
from .. import events
from ..events import Order
from ..patches import Function
from .backend import aten, implement, native, pending_errors
from .gpu import VirtualGpu
from .kernels import VirtualKernel
from .memory import buffer_of

_ENGINE = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__
# Its holders are then the engine's buffer, the dispatcher's stack and the Python object.
_USES_OF_A_LONE_TENSOR = 3
# The tensor, and the Python object that we keep for each storage.
_USES_OF_A_LONE_STORAGE = 2


def install(gpu: VirtualGpu) -> None:
    events.backward.around(partial(_run_backward, gpu), Order.DEVICE)
    implement("add.Tensor", partial(_add, VirtualKernel(gpu, aten.add.Tensor), VirtualKernel(gpu, aten.add_.Tensor)))


def _run_backward(gpu: VirtualGpu, proceed: Function, /, *args: Any, **kwargs: Any) -> Any:
    if gpu.tracker.position.phase not in ("backward", "recompute"):
        gpu.trace.add(BackwardBegins(gpu.tracker.here()))
    try:
        # In the caller's thread, where its stack and module are known, and where a hook's error can be caught.
        with torch.autograd.set_multithreading_enabled(False), gpu.tracker.on_stream(0):
            return gpu.tracker.call("", "backward", proceed, *args, **kwargs)
    except SystemError:
        if pending_errors:
            raise pending_errors.pop() from None
        raise


def _add(add: VirtualKernel, add_in_place: VirtualKernel, one: Any, other: Any, **options: Any) -> Any:
    """The engine sums two gradients in place if nothing else holds the first, and would count our handle as one."""
    if sys._getframe(1).f_code is _ENGINE and not options and _is_free_to_reuse(one, other):
        return add_in_place(one, other)
    return add(one, other, **options)


def _is_free_to_reuse(one: Any, other: Any) -> bool:
    is_plain = {type(one), type(other)} == {torch.Tensor}
    return bool(
        is_plain
        and not (torch.is_grad_enabled() or one.is_cpu)
        and (one.shape, one.dtype) == (other.shape, other.dtype)
        and one._use_count() == _USES_OF_A_LONE_TENSOR
        and native._storage_Use_Count(one.untyped_storage()._cdata) == _USES_OF_A_LONE_STORAGE
        # A sum within one node's formula is made from that node's own temporaries, and is not in place.
        and buffer_of(one).made_by != native._current_autograd_node()._sequence_nr()
        and aten.is_non_overlapping_and_dense(one)
    )
