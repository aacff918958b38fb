"""What `windtunnel cost` is asked, with its defaults filled in and its contradictions refused."""

from dataclasses import dataclass
from math import ceil

from windtunnel.analysis.cost.formula import FLOPS_PER_PARAMETER_AND_TOKEN, MOST_GPUS
from windtunnel.analysis.cost.terms import Terms
from windtunnel.core.errors import InputError
from windtunnel.core.hardware import PRECISIONS, Gpu, find_gpu
from windtunnel.core.hardware.choice import DEFAULT_GPU
from windtunnel.core.units.numbers import quoted

DEFAULT_MFU = 0.4
# Adam in mixed precision: 2 for the weight, 2 for its gradient, 12 for fp32 copy and moments (arXiv 1910.02054).
_BYTES_PER_PARAMETER = 16
_PRECISION_NAMES = {name: name for name in PRECISIONS} | {
    "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float64": "fp64", "float8": "fp8",
}  # fmt: skip


@dataclass(frozen=True)
class Question:
    flops: float | None
    """None is to be solved for, and so is a `gpu_count` of None."""
    params: float | None
    tokens: float | None
    gpu: Gpu | None
    gpu_count: int | None
    precision: str | None
    peak_tflops: float
    mfu: float
    terms: Terms

    @property
    def state_bytes(self) -> float:
        return (self.params or 0) * _BYTES_PER_PARAMETER

    @property
    def least_gpus(self) -> int:
        """That can hold the model and the optimizer's state between them."""
        return max(ceil(self.state_bytes / self.gpu.capacity_bytes), 1) if self.gpu else 1


def ask(
    *,
    flops: float | None = None,
    params: float | None = None,
    tokens: float | None = None,
    gpu: Gpu | None = None,
    gpu_count: int | None = None,
    precision: str | None = None,
    peak_tflops: float | None = None,
    mfu: float | None = None,
    terms: Terms,
) -> Question:
    if params and tokens:
        if flops:
            raise InputError("Give --flops, or --params and --tokens, but not all three.")
        flops = float(FLOPS_PER_PARAMETER_AND_TOKEN * params * tokens)
    if not (flops or terms.budget or (terms.deadline_seconds and gpu_count)):
        raise InputError(
            "Say how much work it is: --flops 5.88e23, or --params 7B --tokens 1T. "
            "To find how much can be done, give --budget, or --deadline and --gpus."
        )
    if gpu_count and gpu_count > MOST_GPUS:
        raise InputError(f"--gpus: at most {MOST_GPUS:,}.")
    if peak_tflops is None:
        gpu = gpu or find_gpu(DEFAULT_GPU)
        precision, peak_tflops = _peak_of(gpu, precision)
    elif precision is not None:
        raise InputError("Give --precision or --peak-tflops, not both: the precision only chooses the card's peak.")
    if terms.budget and terms.prices.price_of(gpu) is None:
        raise InputError(f"--budget needs a price, and {terms.prices.why_none(gpu)}. Give --price.")
    gpu_count = gpu_count or (None if terms.deadline_seconds else 1)
    return Question(flops, params, tokens, gpu, gpu_count, precision, peak_tflops, mfu or DEFAULT_MFU, terms)


def _peak_of(gpu: Gpu, typed: str | None) -> tuple[str, float]:
    if typed is None:
        # The card's usual precision for training. Before Tensor Cores, fp16 is no faster than fp32.
        precision = "bf16" if "bf16" in gpu.tflops else "fp16" if gpu.compute_capability >= (7, 0) else "fp32"
    elif not (precision := _PRECISION_NAMES.get(typed.strip().lower().removeprefix("torch."), "")):
        raise InputError(f"--precision: {quoted(typed)} is none of {', '.join(PRECISIONS)}.")
    if precision not in gpu.tflops:
        raise InputError(f"--precision: {gpu.id} has no {precision}. It has {', '.join(gpu.tflops)}.")
    if not (rate := gpu.tflops[precision]):
        raise InputError(f"No source gives the {precision} rate of {gpu.id}. Give --peak-tflops.")
    return precision, rate
