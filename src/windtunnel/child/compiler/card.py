"""Answers what Inductor would ask of the card, its driver and Triton."""

import importlib
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import scheduler
from torch._inductor.fx_passes import pad_mm
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ...core.trace.notes import Compilation
from ..gpu.backend import native
from ..gpu.convolution import convolution_format
from ..gpu.gpu import VirtualGpu
from ..patches import Function, replace, wrap

OLDEST_FOR_TRITON = (7, 0)
# Inductor pads a product only above half of the card's FLOPs per byte: 100 on an A100, and 150 on an H100.
_LEAST_INTENSITY_TO_PAD = 128


def install(gpu: VirtualGpu) -> None:
    for module in (scheduler, pad_mm):
        replace(module, "has_triton", lambda: True)
    # It would run `nvcc`, to describe the machine in a bug report that nobody asked for.
    wrap(importlib.import_module("torch._dynamo.repro.after_aot"), "save_graph_repro", lambda *_, **__: None)
    wrap(native, "_conv_determine_backend_memory_format", _convolution_format)
    wrap(torch.Generator, "get_state", _without_modes)
    wrap(
        torch.Generator,
        "set_state",
        lambda call, self, state: self if is_fake(state) else _without_modes(call, self, state),
    )
    name = "_should_pad" if hasattr(pad_mm, "_should_pad") else "_should_pad_bench"
    wrap(pad_mm, name, lambda _, match, left, right, *args, **kwargs: _should_pad(gpu, left, right))


def _without_modes(original: Function, *args: Any) -> Any:
    """A real generator's state is read and set in C++, where tracing does not see it."""
    with _disable_current_modes():
        return original(*args)


def _convolution_format(original: Function, input: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
    """A fake convolution must choose the layout that the virtual one will."""
    if input.device.type != "cuda":
        return original(input, weight, backend)
    return convolution_format(SimpleNamespace(input=input, weight=weight))


def _should_pad(gpu: VirtualGpu, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Inductor times both forms. Padding wins where rows that are not 16-byte aligned slow the Tensor Cores."""
    m, k, n = (each if isinstance(each, int) else each.node.hint for each in (*left.shape[-2:], right.shape[-1]))
    if None in (m, k, n) or (left.itemsize == 4 and native._get_fp32_precision_getter("cuda", "matmul") != "tf32"):
        return False
    rows = [each.shape[-1 if each.stride(-1) == 1 else -2] for each in (left, right)]
    is_misaligned = any(isinstance(row, int) and row * left.itemsize % 16 for row in (*rows, right.shape[-1]))
    pads = is_misaligned and m * k * n > _LEAST_INTENSITY_TO_PAD * (m * k + k * n + m * n)
    if pads:
        gpu.note(Compilation("padded"))
    return bool(pads)
