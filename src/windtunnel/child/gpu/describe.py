"""What the trace says of a kernel besides its arguments: its FLOPs, its backend and the switches in force."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .backend import native
from .convolution import convolution_backend
from .gpu import VirtualGpu
from .operators import Operator

MATMULS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "addmv", "dot", "vdot"}
CONVOLUTIONS = {"convolution", "convolution_backward"}
_RECURRENT = {"_cudnn_rnn", "_cudnn_rnn_backward"}
_TF32_SETTINGS = (
    dict.fromkeys(MATMULS, "matmul") | dict.fromkeys(CONVOLUTIONS, "conv") | dict.fromkeys(_RECURRENT, "rnn")
)


def switch_reader(operator: Operator) -> Callable[[], object]:
    """A quick reading of all the settings that the operator's plan depends on."""
    if operator.family in _TF32_SETTINGS:
        return lambda: (*describe_switches(operator).values(), native._get_cudnn_enabled())
    return native._get_deterministic_algorithms  # type: ignore[no-any-return]


def describe_switches(operator: Operator) -> dict[str, bool]:
    switches = {"deterministic": native._get_deterministic_algorithms()}
    if setting := _TF32_SETTINGS.get(operator.family):
        switches["tf32"] = native._get_fp32_precision_getter("cuda", setting) == "tf32"
    if operator.family in CONVOLUTIONS:
        switches["deterministic"] |= native._get_cudnn_deterministic()
        switches["cudnn_benchmark"] = native._get_cudnn_benchmark()
    return switches


def describe_backend(gpu: VirtualGpu, operator: Operator, call: Any) -> tuple[str | None, dict[str, str]]:
    """The backend's name, and why faster ones were refused."""
    if gpu.tracker.position.backend:
        name, refused = gpu.tracker.position.backend
        return name, dict(refused)
    if operator.family in CONVOLUTIONS:
        return convolution_backend(gpu.card, call), {}
    return next((name for name in ("cudnn", "flash", "efficient") if name in operator.name), None), {}


def count_flops(operator: Operator, meta: Any, results: tuple[Any, ...]) -> int:
    args, kwargs = meta
    if operator.family in _RECURRENT:
        sequence, weights = args[0], args[1]
        passes = 2 if operator.family.endswith("backward") else 1
        return int(2 * passes * sequence.shape[:-1].numel() * sum(each.numel() for each in weights if each.dim() == 2))
    if operator.family in ("_grouped_mm", "_scaled_grouped_mm"):
        # The groups, such as experts, divide one dimension among them, unless both operands are stacks.
        first, second = args[:2]
        stacked = len(first) if first.dim() == second.dim() == 3 else 1
        return int(2 * stacked * first.shape[-2:].numel() * second.shape[-1])
    if operator.family == "convolution_backward":
        # The library's formula leaves out the groups in the weight's gradient. Each gradient costs one forward pass.
        call = operator.bind(args, kwargs)
        places = call["input" if call["transposed"] else "grad_output"]
        forward = 2 * places.numel() * call["weight"].shape[1:].numel()
        return int(forward * sum(call["output_mask"][:2]))
    packet = getattr(torch.ops.aten, _COUNTED_AS.get(operator.family, operator.family), operator.op.overloadpacket)
    if formula := flop_registry.get(packet):
        kwargs = {name: value for name, value in kwargs.items() if name not in operator.outs}
        used = args[: _OPERANDS.get(packet.__name__)]
        return int(formula(*used, **kwargs, out_val=results[0] if len(results) == 1 else results))
    return 0


_COUNTED_AS = {"_addmm_activation": "addmm", "addbmm": "baddbmm", "_int_mm": "mm"}
# The overloads that take an `out_dtype` would hand it to the formula as the output's shape.
_OPERANDS = {"mm": 2, "bmm": 2, "addmm": 3, "baddbmm": 3}
