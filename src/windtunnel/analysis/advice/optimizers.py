"""Optimizers that take more time or memory than they need."""

from collections.abc import Iterator
from math import copysign
from pathlib import PurePath

from windtunnel.analysis.advice.loop import at_line, find_loop
from windtunnel.analysis.advice.places import at, frames, site
from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix, join_fixes
from windtunnel.core.trace.entries import Collective, Entry, Launch, Sync
from windtunnel.core.trace.notes import OptimizerMade
from windtunnel.core.trace.shared import Context, Kernel, TensorSpec

# A larger all-gather is of weights, and not of a metric.
_MAX_SMALL_BYTES = 1 << 20


def unfused_optimizer(job: Subject) -> Iterator[Finding]:
    updates = {each for each in job.launches if _optimizer_file(each.context)}
    lasts = {each: weights for each in updates if (weights := _updated_weights(each))}
    kinds = {_optimizer_file(each.context) for each in lasts}
    made = [note for note in fusable_optimizers(job) if note.class_name.lower().removesuffix("w") in kinds]
    if not made:
        return
    # One kernel stands for all of a step's, in the place of the first.
    weights = [weight for each in job.window[-1] if type(each) is Launch for weight in lasts.get(each, ())]
    firsts = [next((each for each in step if type(each) is Launch and each in updates), None) for step in job.window]
    fused = _fused_update(weights, made[0].class_name, has_momentum=any("mul" in each.kernel.name for each in updates))

    def edit(entry: Entry) -> list[Entry]:
        if type(entry) is Launch and entry in updates:
            return [Launch(entry.context, fused)] if any(entry is first for first in firsts) else []
        return [] if type(entry) is Sync and is_the_updates(entry.context) else [entry]

    sites = {site(each.context) for each in updates}
    gain = job.gain(edit, lambda life: bool(life.role or site(life.context) not in sites), change="fused-optimizer")
    yield Finding(
        code=Code.UNFUSED_OPTIMIZER,
        severity=job.severity(gain),
        message=f"{made[0].class_name} goes over the weights several times. Its fused kernel does so once.",
        fix=fused_fix(job, made[0]),
        gain=gain,
        **at(made[0].stack),
    )


def fusable_optimizers(job: Subject) -> list[OptimizerMade]:
    """Where each is made. A fused kernel refuses sparse gradients."""
    return [] if job.uses("sparse-gradients") else [made for made in job.trace.of(OptimizerMade) if made.is_fusable]


def fused_fix(job: Subject, made: OptimizerMade) -> Fix:
    fix = f"fused=True,  # in {made.class_name}{at_line(made.stack)}, in place of any foreach="
    is_setting = _is_made_by_trainer(made) and made.class_name == "AdamW"
    return (
        find_loop(job)
        .fix(fix, transformers=['optim="adamw_torch_fused"'] if is_setting else [])
        .making("fused-optimizer")
    )


def eight_bit_fix(job: Subject) -> Fix | None:
    """For torch's Adam and AdamW, where neither weights nor state are sharded."""
    made = next((note for note in job.trace.of(OptimizerMade) if note.class_name != "SGD"), None)
    gathered = (each for each in job.in_window() if type(each) is Collective and each.operation == "all_gather")
    is_sharded = any(each.size_bytes > _MAX_SMALL_BYTES for each in gathered)
    if not made or is_sharded or job.uses("sparse-gradients"):
        return None
    fix = (
        f"# In place of {made.class_name}{at_line(made.stack)}, with its arguments but fused=:\n"
        f"optimizer = bitsandbytes.optim.{made.class_name}8bit(...)"
    )
    setting = ['optim="adamw_bnb_8bit"'] if _is_made_by_trainer(made) else []
    both = join_fixes(Fix(code="# pip install bitsandbytes"), find_loop(job).fix(fix, transformers=setting))
    return both.making("8-bit-optimizer", caution="An 8-bit optimizer rounds its moments, so check the loss.")


def is_the_updates(context: Context) -> bool:
    """A scaler waits to learn of overflow unless the optimizer is fused, so that wait is the optimizer's."""
    return context.phase == "optimizer" or any(frame.file.endswith("grad_scaler.py") for frame in frames(context))


def _is_made_by_trainer(made: OptimizerMade) -> bool:
    stack = made.stack.outwards() if made.stack else ()
    return any(frame.function == "create_optimizer" and not frame.is_users for frame in stack)


def _optimizer_file(context: Context) -> str | None:
    """`adam` or `sgd`, for what those optimizers of torch's do themselves."""
    paths = (PurePath(frame.file) for frame in frames(context) if context.phase == "optimizer")
    own = (path.stem for path in paths if path.parts[-3:-1] == ("torch", "optim"))
    return next((name for name in own if name in ("adam", "sgd")), None)


def _updated_weights(launch: Launch) -> list[TensorSpec]:
    """What the last kernel of an update writes."""
    name, alpha = launch.kernel.name, launch.kernel.arguments.get("alpha")
    is_descent = name.endswith("add_") and isinstance(alpha, float) and copysign(1, alpha) < 0
    return launch.kernel.outputs if name.endswith("addcdiv_") or is_descent else []


def _fused_update(weights: list[TensorSpec], optimizer: str, *, has_momentum: bool) -> Kernel:
    states = ["exp_avgs", "exp_avg_sqs"] if optimizer != "SGD" else ["momentum_buffer_list"] * has_momentum
    arguments = dict.fromkeys(["self", "grads", *states], weights)
    return Kernel(f"aten::_fused_{optimizer.lower()}_", arguments, weights * len(arguments))


RULES = (unfused_optimizer,)
