"""How to turn autocast on, and what it would make of a trace. An estimate: `--try` runs the real casting rules."""

from dataclasses import replace

from windtunnel.analysis.advice.arithmetic import half_name
from windtunnel.analysis.advice.edits import HALVES, cast, retyped, swapping
from windtunnel.analysis.advice.loop import find_loop
from windtunnel.analysis.advice.scaling import KEEP_FP32, scaler_code, trains_half_weights
from windtunnel.analysis.advice.subject import Edit, Subject
from windtunnel.analysis.memory.lifetimes import Life
from windtunnel.core.results.fix import Fix, join_fixes
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Context, Kernel

# Autocast runs these in fp32 and casts on the way in or out (PyTorch's "CUDA Ops that can autocast to float32").
_CAST_UP = ("layer_norm", "group_norm", "softmax", "loss", "pow", "rsqrt", "linalg_vector_norm")
# These are fed by fp32 weights, which autocast leaves alone.
_UNTOUCHED = ("embedding", "_foreach")


def autocast_fix(job: Subject, dtype: str) -> Fix:
    name, other = half_name(dtype), next(each for each in HALVES if each != dtype)
    code = f'with torch.autocast("cuda", dtype=torch.{dtype}):  # model and loss'
    if dtype == "float16" and job.trains:
        code += f"\n{scaler_code(job)}"
    uses_other = any(each.kernel.flops and each.kernel.outputs[0].dtype == other for each in job.launches)
    fixes = [find_loop(job).in_precision(code, name, half_name(other) if uses_other else None)]
    if trains_half_weights(job):
        fixes.append(Fix(code=KEEP_FP32))
    if any(each.kernel.name == "binary_cross_entropy" for each in job.launches):
        fixes.append(Fix(code="nn.BCEWithLogitsLoss()  # autocast refuses Sigmoid and BCELoss"))
    return join_fixes(*fixes).making(name)


def with_autocast(job: Subject, dtype: str) -> Edit:
    # A transformer's residual stream starts at an embedding or a norm in fp32, and every sum onto it stays so.
    has_stream = any("layer_norm" in each.kernel.name or "embedding" in each.kernel.name for each in job.launches)
    has_flash = job.gpu.compute_capability >= (8, 0)

    def convert(launch: Launch) -> list[Kernel]:
        kernel, name = launch.kernel, launch.kernel.name
        floats = [each for each in kernel.outputs if each.dtype == "float32"]
        if not floats or not _is_covered(launch.context, kernel) or (has_stream and name in ("add", "add_")):
            return [kernel]
        if any(word in name for word in _CAST_UP):
            return [kernel, cast(floats[0], dtype)]
        half = retyped(kernel, ["float32"], dtype)
        if kernel.backend == "efficient" and has_flash and kernel.arguments.get("attn_bias") is None:
            return [replace(half, operator=half.operator.replace("efficient", "flash"), backend="flash")]
        return [half, *_weight_casts(launch, dtype)]

    return swapping({launch: convert(launch) for launch in job.launches})


def size_under_autocast(job: Subject, life: Life) -> float:
    """Activations halve, unless they may be part of a norm or a residual. Each weight gains a 16-bit copy."""
    if life.role == "parameters":
        return 1 + job.weight_shards / 2  # The copy is of the whole weight, and is kept for backward.
    kernel = life.kernel
    if life.role or not kernel or not life.context.module or not _is_covered(life.context, kernel):
        return 1
    # What is kept of a layer norm's output is the 16-bit copy that the next layer takes.
    is_cast_up = any(word in kernel.name for word in _CAST_UP) and kernel.name != "native_layer_norm"
    stays = kernel.name in ("add", "mul") or is_cast_up
    return 1 if stays or all(each.dtype != "float32" for each in kernel.outputs) else 0.5


def _is_covered(context: Context, kernel: Kernel) -> bool:
    is_in_model = context.phase == "backward" or bool(context.module) or kernel.flops or "softmax" in kernel.name
    return context.phase != "optimizer" and bool(is_in_model) and not any(word in kernel.name for word in _UNTOUCHED)


def _weight_casts(launch: Launch, dtype: str) -> list[Kernel]:
    """A weight or bias is cast down before forward, and its gradient up after backward."""
    if launch.context.phase == "backward" or not launch.kernel.flops:
        return []
    arguments = launch.kernel.arguments
    names = {"addmm": ("mat2", "self"), "mm": ("mat2",), "convolution": ("weight", "bias")}.get(launch.kernel.name, ())
    casts = [cast(arguments[name], dtype) for name in names if arguments[name] and arguments[name].dtype == "float32"]
    return casts * (2 if launch.context.grad_enabled and launch.context.phase == "forward" else 1)
