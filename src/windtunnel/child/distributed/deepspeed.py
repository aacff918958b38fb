"""DeepSpeed's engine and ZeRO run as they are, but for the operators that it compiles. Tried on DeepSpeed 0.20.3."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ...core.trace.notes import Simplification
from ..gpu.gpu import VirtualGpu
from ..imports import when_imported
from ..patches import Function, wrap


def install(gpu: VirtualGpu) -> None:
    load = partial(_load, gpu)
    when_imported("deepspeed.ops.op_builder.builder", lambda module: wrap(module, "OpBuilder.load", load))
    when_imported(
        "deepspeed.runtime.engine", lambda module: wrap(module, "DeepSpeedEngine._take_model_step", _one_step)
    )


class _HostOptimizer:
    """A compiled optimizer for the CPU, which touches no GPU memory. It says no to each optional feature."""

    def __getattr__(self, name: str) -> Function:
        return lambda *args: False


def _load(gpu: VirtualGpu, original: Function, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.name == "fused_adam":
        return SimpleNamespace(multi_tensor_adam=_fused_adam)
    if builder.name not in ("cpu_adam", "cpu_adagrad", "cpu_lion"):
        gpu.give_up(f"DeepSpeed would compile its {builder.name} operator, whose work cannot be seen.")
    gpu.note(Simplification("host-optimizer-skipped"))
    return _HostOptimizer()


def _fused_adam(chunk_size: int, skip: torch.Tensor, lists: list[list[torch.Tensor]], *scalars: Any) -> None:
    """torch's fused AdamW reads and writes the same four lists."""
    gradients, parameters, means, variances = lists
    torch._fused_adamw_(
        parameters, gradients, means, variances, [], [skip] * len(parameters),
        lr=0.0, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
    )  # fmt: skip


def _one_step(original: Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ZeRO steps the optimizer once for each group of parameters, and all of those make one update."""
    optimizer = getattr(engine, "basic_optimizer", None)
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return original(engine, *args, **kwargs)
    return torch.optim.Optimizer.profile_hook_step(lambda _: original(engine, *args, **kwargs))(optimizer)
