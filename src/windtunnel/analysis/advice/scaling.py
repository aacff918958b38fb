"""Loss scaling, which fp16 needs: whether the script has it, and how to add it."""

from windtunnel.analysis.advice.edits import HALVES
from windtunnel.analysis.advice.places import frames, libraries
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.memory.lifetimes import Life
from windtunnel.core.trace.entries import Launch

KEEP_FP32 = (
    "for p in model.parameters():  # what is trained must be in fp32\n"
    "    p.data = p.data.float() if p.requires_grad else p.data"
)
_OVERFLOW_CHECKS = ("_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_")
_UNSCALING = ("mul_", "div_", "_foreach_mul_", "_foreach_div_")
# A smaller factor is more likely the weight of one term of a loss.
_MIN_SCALE = 128


def scaler_code(job: Subject) -> str:
    """The lines that add a GradScaler. Gradients that are still scaled would be clipped to almost nothing."""
    lines = ['scaler = torch.amp.GradScaler("cuda")  # once, before the loop', "scaler.scale(loss).backward()"]
    if any(map(_clips, job.launches)):
        lines.append("scaler.unscale_(optimizer)  # before the gradients are clipped")
    return "\n".join([*lines, "scaler.step(optimizer)", "scaler.update()"])


def scales_the_loss(job: Subject) -> bool:
    """A GradScaler has kernels of its own. DeepSpeed, Apex and Megatron scale in their optimizers, with plain ones."""
    updates = {each.context for each in job.launches if each.context.phase == "optimizer"}
    has_own = any(library in ("deepspeed", "apex", "megatron") for each in updates for library in libraries(each))
    return has_own or any(each.kernel.name in _OVERFLOW_CHECKS for each in job.all_launches) or _scales_by_hand(job)


def trains_half_weights(job: Subject) -> bool:
    """By their gradients. The kernel that makes one may make tensors of other dtypes too."""
    gradients = [(life, life.kernel.outputs) for life in job.lives if life.role == "gradients" and life.kernel]
    dtypes = ({each.dtype for each in outputs if each.size_bytes == life.size_bytes} for life, outputs in gradients)
    return any(each and each.issubset(HALVES) for each in dtypes)


def size_with_fp32_weights(job: Subject, life: Life) -> float:
    """A weight that is trained doubles, and gains a 16-bit copy. Its gradient and state double."""
    if life.role == "parameters":
        return 3 if life.module in job.trained_modules else 1
    return 2 if life.role else 1


def _scales_by_hand(job: Subject) -> bool:
    """The loss is multiplied by a large number, or by a tensor that the gradients are then divided by."""
    loose = [each for each in job.launches if each.context.phase == "forward" and not each.context.module]
    products = (each.kernel for each in loose if each.kernel.name in ("mul", "mul_") and each.context.grad_enabled)
    factors = [each.arguments["other"] for each in products if each.outputs[0].numel == 1]
    numbers = [each for each in factors if isinstance(each, int | float)]
    unscales = any(
        each.kernel.name in _UNSCALING and each.kernel.outputs[0].numel > 1 and not _clips(each) for each in loose
    )
    return any(each >= _MIN_SCALE for each in numbers) or (len(numbers) < len(factors) and unscales)


def _clips(launch: Launch) -> bool:
    return any(frame.file.endswith("clip_grad.py") for frame in frames(launch.context))
