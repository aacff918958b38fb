"""A loss over a large vocabulary, and what it would hold if it were computed in chunks."""

import re
from typing import NamedTuple

from windtunnel.analysis.advice.loop import find_loop
from windtunnel.analysis.advice.places import frames, owner
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.memory.lifetimes import Life
from windtunnel.core.results.fix import Fix, join_fixes
from windtunnel.core.trace.entries import BackwardBegins, Launch

_MIN_CLASSES, _CHUNKS, _MEAN = 8192, 8, 1
_CHUNKED_LOSS = f"""\
from torch.utils.checkpoint import checkpoint
def part(h, y):  # head is the model's last layer, and h its input
    return F.cross_entropy(head(h), y, {{options}}reduction="sum")
pairs = zip(h.flatten(0, -2).chunk({_CHUNKS}), y.flatten().chunk({_CHUNKS}))
loss = sum(checkpoint(part, *p, use_reentrant=False) for p in pairs)
loss = loss / (y != {{ignored}}).sum()"""
_LIGER = (
    "from liger_kernel.transformers import AutoLigerKernelForCausalLM\n"
    "model = AutoLigerKernelForCausalLM.from_pretrained(...)"
)
# Some of those in Liger's MODEL_TYPE_TO_APPLY_LIGER_FN. It leaves a model that it does not know as it is.
_LIGERS_MODELS = re.compile(r"modeling_(llama|mistral|mixtral|gemma[23]?|qwen[23]|phi3|granite|olmo2)\.py$")


class LargeLoss(NamedTuple):
    launch: Launch
    copies: set[Life]
    """All that is as large as the logits."""
    fix: Fix | None
    """None where we know no way to compute the same in chunks."""

    def resize(self, life: Life) -> float:
        return 1 / _CHUNKS if life in self.copies else 1


def find_large_loss(job: Subject) -> LargeLoss | None:
    """Only one that is held in fp32. A loss that is called several times to a pass is in chunks already."""
    passes = sum(type(entry) is BackwardBegins for entry in job.in_window())
    losses = [
        launch
        for launch, count in job.launches.items()
        if launch.kernel.name == "_log_softmax" and launch.context.phase == "forward" and launch.context.grad_enabled
        if count <= passes and launch.kernel.outputs[0].shape[launch.kernel.arguments["dim"] :][:1] >= [_MIN_CLASSES]
    ]
    if not losses:
        return None
    launch = max(losses, key=lambda each: each.kernel.outputs[0].numel)
    count = launch.kernel.outputs[0].numel
    copies = {life for life in job.lives if _holds_about(life, count)}
    is_fp32 = any(life.size_bytes >= 4 * count for life in copies)
    return LargeLoss(launch, copies, _fix(job, launch)) if is_fp32 else None


def _fix(job: Subject, softmax: Launch) -> Fix | None:
    if owner(softmax.context):
        stack = frames(softmax.context)
        is_causal = any(frame.function == "ForCausalLMLoss" for frame in stack)
        if not is_causal or not any(_LIGERS_MODELS.search(frame.file) for frame in stack):
            return None
        liger = find_loop(job).fix(_LIGER, transformers=["use_liger_kernel=True"])
        return join_fixes(Fix(code="# pip install liger-kernel"), liger)
    count = softmax.kernel.outputs[0].numel
    readers = [each.kernel for each in job.launches if each.context.phase == "forward" and each.kernel.inputs]
    readers = [each for each in readers if each.inputs[0].numel == count and each.name.startswith(("nll_loss", "sum"))]
    picks = next((each.arguments for each in readers if each.name != "sum"), None)
    # Soft labels, weights for the classes and a loss for each token are all summed in other ways.
    if not picks or picks["weight"] or picks["reduction"] != _MEAN:
        return None
    ignored = picks["ignore_index"]
    options = [] if ignored == -100 else [f"ignore_index={ignored}"]
    if any(each.name == "sum" for each in readers):
        options.append("label_smoothing=smoothing")
    return Fix(code=_CHUNKED_LOSS.format(options="".join(f"{each},\n        " for each in options), ignored=ignored))


def _holds_about(life: Life, count: int) -> bool:
    """A causal model's labels are shifted, so its logits may be a row longer than those of its loss."""
    outputs = life.kernel.outputs[:1] if life.kernel and not life.role else []
    return any(count <= each.numel <= 1.02 * count and each.size_bytes == life.size_bytes for each in outputs)
