"""The size of a job's batch, where it can be known, and the memory that follows it."""

from itertools import takewhile
from math import gcd

from windtunnel.analysis.advice.attention_calls import find_unfused, is_fused_attention
from windtunnel.analysis.advice.loop import find_loader, find_loop
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.memory.lifetimes import Life
from windtunnel.core.trace.entries import BackwardBegins, Batch
from windtunnel.core.trace.shared import Context

_GATHER_WEIGHTS = ("/distributed/fsdp/", "/runtime/zero/partition")


def find_batch_size(job: Subject) -> int | None:
    """As a trainer or a loader has it. Else by the kernels whose first dimension is the batch by their definition."""
    if size := find_loop(job).batch_size:
        return size
    kinds = [type(entry) for entry in job.in_window()]
    # With more passes than batches, the script cuts them up itself.
    if (loader := find_loader(job)) and loader.batch_size and kinds.count(Batch) >= kinds.count(BackwardBegins):
        return loader.batch_size
    kernels = [each.kernel for each in job.launches if each.context.phase == "forward"]
    tensors = [each.arguments["input"] for each in kernels if each.name == "convolution"]
    tensors += [each.arguments["query"] for each in kernels if is_fused_attention(each)]
    tensors += [scores for call in find_unfused(job) if len((scores := call.softmax.kernel.outputs[0]).shape) == 4]
    # Windows or frames may be folded into some of them.
    return gcd(*(each.shape[0] for each in tensors)) or None


def sized_by_the_batch(job: Subject) -> set[Life]:
    """What a pass makes, other than gradients and copies of the weights."""
    weights = {life.size_bytes for life in job.lives if life.role == "parameters"}
    gathering = set(filter(_gathers_weights, {life.context for life in job.lives}))
    return {
        life
        for life in job.lives
        if not life.role and life.kernel and life.context.phase != "optimizer" and life.context not in gathering
        if life.context.module or life.context.phase != "forward" or life.end < len(job.trace)
        if not _is_weight_shaped(life, weights)
    }


def has_batch_norm(job: Subject) -> bool:
    """In training mode, where the samples of a batch affect each other."""
    return any("batch_norm" in each.kernel.name and each.kernel.arguments.get("training") for each in job.launches)


def _gathers_weights(context: Context) -> bool:
    """Only by the frames inside the innermost module, since a sharding wrapper is on every stack."""
    inner = takewhile(lambda frame: frame.function != "forward", context.stack.outwards() if context.stack else ())
    return any(folder in frame.file for frame in inner for folder in _GATHER_WEIGHTS)


def _is_weight_shaped(life: Life, weight_sizes: set[int]) -> bool:
    outputs = life.kernel.outputs if life.kernel else []
    is_cast = life.kernel is not None and life.kernel.name == "copy_" and len(outputs[0].shape) == 2
    return is_cast and 4 * outputs[0].numel in weight_sizes
