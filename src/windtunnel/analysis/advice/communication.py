"""Collectives that the GPU's own work does not hide."""

from collections import Counter
from collections.abc import Iterator

from windtunnel.analysis.advice.arithmetic import best_half, half_name
from windtunnel.analysis.advice.edits import dropping
from windtunnel.analysis.advice.loop import at_line, find_loop
from windtunnel.analysis.advice.places import at, frames
from windtunnel.analysis.advice.scaling import scaler_code
from windtunnel.analysis.advice.subject import Edit, Subject
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.entries import BackwardBegins, Collective
from windtunnel.core.trace.parallelism import find_parallelism
from windtunnel.core.units.numbers import format_seconds

# Some of the last bucket is always exposed, so a little is no flaw.
_NOTICEABLE_SHARE = 0.01
_NO_SYNC = Fix(code="with model.no_sync():  # forward and backward of all but the last batch")
_HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"


def exposed_communication(job: Subject) -> Iterator[Finding]:
    collectives = [entry for entry in job.in_window() if type(entry) is Collective]
    whole = job.gain(dropping(lambda entry: type(entry) is Collective)) if collectives else None
    if not whole or not whole.step_seconds or (whole.step_share or 0) < _NOTICEABLE_SHARE:
        return
    sizes: Counter[str] = Counter()
    for each in collectives:
        sizes[each.operation] += each.size_bytes
    operation = sizes.most_common(1)[0][0]
    largest = max((each for each in collectives if each.operation == operation), key=lambda each: each.size_bytes)
    remedy, fix, edit = _remedy(job, largest)
    gain = job.gain(edit) if edit else None
    yield Finding(
        code=Code.EXPOSED_COMMUNICATION,
        severity=job.severity(gain) if gain else "info",
        message=f"The GPU waits {format_seconds(whole.step_seconds)} a step ({whole.step_share:.0%}) for collectives, "
        f"mostly {operation}. {remedy}",
        fix=fix,
        gain=gain,
        **at(largest.context.stack),
    )


def _remedy(job: Subject, largest: Collective) -> tuple[str, Fix | None, Edit | None]:
    """In words, as code and as an edit."""
    tensor_groups = find_parallelism(job.window, 1).tensor_groups
    # What tensor-parallel ranks exchange is activations, which every micro-batch needs.
    collectives = [each for each in job.in_window() if type(each) is Collective and each.ranks not in tensor_groups]
    if largest.ranks in tensor_groups:
        return "Tensor-parallel ranks exchange activations in each layer, which needs a fast link.", None, None
    sums = [each for each in collectives if each.operation == "all_reduce" and each.context.phase == "backward"]
    dtype = best_half(job.gpu) or "float16"
    if sums and _uses_ddp(job):
        if early := _before_the_last_backward(job, set(sums)):
            return "Gradients are summed after every micro-batch, and once a step would do.", _NO_SYNC, _without(early)
        if largest in sums and _has_fp32_gradients(job, sums) and (fix := _compression_fix(job, dtype)):
            return "Gradients travel in fp32. Half the bytes would do, or a larger batch.", fix, _halving(sums)
    halves = any(each.kernel.flops and each.kernel.outputs[0].item_bytes == 2 for each in job.launches)
    shards = [each for each in collectives if each.operation in ("all_gather", "reduce_scatter")]
    if largest in shards and not halves and best_half(job.gpu) and (fix := _sharded_fix(job, largest, dtype)):
        return "Weights and gradients travel in fp32.", fix, _halving(shards)
    return "A larger batch on each GPU would hide more of it, and so would a faster link.", None, None


def _uses_ddp(job: Subject) -> bool:
    """DeepSpeed and loops that sum gradients by hand have neither its `no_sync` nor its hooks."""
    contexts = {each.context for each in job.launches}
    return any(frame.file.endswith("/nn/parallel/distributed.py") for each in contexts for frame in frames(each))


def _compression_fix(job: Subject, dtype: str) -> Fix | None:
    """transformers' Trainer has no setting for it."""
    loop, hook = find_loop(job), f"default_hooks.{half_name(dtype)}_compress_hook"
    if loop.library == "lightning":
        return Fix(code=f"{_HOOKS}\n# In the DDPStrategy of the Trainer{at_line(loop.stack)}:\nddp_comm_hook={hook},")
    return None if loop.library else Fix(code=f"{_HOOKS}\nmodel.register_comm_hook(None, {hook})")


def _sharded_fix(job: Subject, collective: Collective, dtype: str) -> Fix | None:
    files = [frame.file for frame in collective.context.stack.outwards()] if collective.context.stack else []
    if not any("/distributed/fsdp/" in file for file in files):
        return None
    is_newer = any("/_fully_shard/" in file for file in files)
    argument, policy = ("mp_policy", "MixedPrecisionPolicy") if is_newer else ("mixed_precision", "MixedPrecision")
    lines = [
        f"from torch.distributed.fsdp import {policy}",
        f"# In each call of {'fully_shard' if is_newer else 'FullyShardedDataParallel'}:",
        f"{argument}={policy}(param_dtype=torch.{dtype}),",
    ]
    if dtype == "float16":
        lines.append(scaler_code(job) if is_newer else "# fp16 also needs fsdp's ShardedGradScaler.")
    return find_loop(job).in_precision("\n".join(lines), half_name(dtype)).making(half_name(dtype))


def _before_the_last_backward(job: Subject, sums: set[Collective]) -> list[Collective]:
    """The all-reduces of each step's earlier backward passes, where the last repeats them."""
    found = []
    for step in job.window:
        passes: list[list[Collective]] = []
        for entry in step:
            if type(entry) is BackwardBegins:
                passes.append([])
            elif type(entry) is Collective and entry in sums:
                passes[-1:] = [[*each, entry] for each in passes[-1:]]
        sizes = [[each.size_bytes for each in group] for group in passes]
        found += [each for group, same in zip(passes[:-1], sizes, strict=False) if same == sizes[-1] for each in group]
    return found


def _has_fp32_gradients(job: Subject, sums: list[Collective]) -> bool:
    """Whether as many bytes are summed as fp32 gradients take, so that no hook has halved them."""
    summed = sum(each.size_bytes for each in sums) / len(job.window)
    updates = (each.kernel for each in job.launches if each.context.phase == "optimizer")
    is_fp32 = any(tensor.dtype == "float32" and tensor.shape for kernel in updates for tensor in kernel.outputs[:1])
    weights = sum(life.size_bytes for life in job.lives if life.role == "parameters" and life.end == len(job.trace))
    return is_fp32 and 0.75 * weights < summed < 1.25 * weights


def _without(entries: list[Collective]) -> Edit:
    identities = set(map(id, entries))  # The last micro-batch's are equal to these, and stay.
    return dropping(lambda entry: id(entry) in identities)


def _halving(entries: list[Collective]) -> Edit:
    halved = {each: each._replace(size_bytes=each.size_bytes // 2) for each in entries}
    return lambda entry: [halved.get(entry, entry) if type(entry) is Collective else entry]


RULES = (exposed_communication,)
