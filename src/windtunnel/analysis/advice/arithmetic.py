"""How much of a step runs on the Tensor Cores, and why the rest does not."""

from collections import defaultdict
from typing import Literal

from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.timing import kernel_precision
from windtunnel.analysis.timing.card import is_depthwise, operand_dtype, product_precision
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.advice import Arithmetic, Reason, TensorCores
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Kernel

_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def has_tensor_cores(gpu: Gpu, dtype: str) -> bool:
    return product_precision(dtype, gpu, allows_tf32=True).unit == "tensor-cores"


def best_half(gpu: Gpu) -> str | None:
    """The 16-bit dtype to train in on this card."""
    return next((dtype for dtype in ("bfloat16", "float16") if has_tensor_cores(gpu, dtype)), None)


def short_name(dtype: str) -> str:
    return _NAMES.get(dtype, dtype)


def half_name(dtype: str) -> Literal["bf16", "fp16"]:
    return "bf16" if dtype == "bfloat16" else "fp16"


def why_not(kernel: Kernel, gpu: Gpu) -> Reason | None:
    """Why a kernel that multiplies matrices misses the Tensor Cores."""
    dtype = operand_dtype(kernel)
    if kernel_precision(kernel, gpu).unit == "tensor-cores":
        return None
    if best_half(gpu) is None:
        return "no-tensor-cores"
    if is_depthwise(kernel):
        return "depthwise"
    if dtype in ("float32", "complex64"):
        return "tf32-off" if has_tensor_cores(gpu, "float32") else "fp32"
    return "fp64" if dtype in ("float64", "complex128") else "card-lacks-precision"


def products(job: Subject) -> list[Launch]:
    return [launch for launch in job.launches if launch.kernel.flops]


def model_products(job: Subject) -> list[Launch]:
    """Without an optimizer's, such as Muon's, whose precision no autocast decides."""
    return [launch for launch in products(job) if launch.context.phase != "optimizer"]


def tensor_core_share(job: Subject) -> TensorCores | None:
    """None where no matrices are multiplied."""
    groups: dict[tuple[str, Reason | None], list[Launch]] = defaultdict(list)
    for launch in products(job):
        kernel, reason = launch.kernel, why_not(launch.kernel, job.gpu)
        name = short_name(operand_dtype(kernel)) if reason else kernel_precision(kernel, job.gpu).name
        groups[name.removesuffix("_tensor"), reason].append(launch)
    flops = {key: sum(each.kernel.flops * job.launches[each] for each in group) for key, group in groups.items()}
    is_timed = job.step_seconds is not None
    parts = [
        Arithmetic(
            precision=precision,
            on_tensor_cores=reason is None,
            reason=reason,
            flops_share=flops[precision, reason] / sum(flops.values()),
            time_share=job.seconds_in(groups[precision, reason]) / job.busy_seconds if is_timed else None,
        )
        for precision, reason in sorted(groups, key=lambda key: -flops[key])
    ]
    on_them = [part for part in parts if part.on_tensor_cores]
    time_share = sum(part.time_share or 0 for part in on_them) if is_timed else None
    flops_share = sum(part.flops_share for part in on_them)
    return TensorCores(flops_share=flops_share, time_share=time_share, parts=parts) if parts else None
