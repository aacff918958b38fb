"""What the user must know of a plan, beyond what its rehearsal shows."""

from collections.abc import Iterator

from windtunnel.core.errors import InputError
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.run import Plan
from windtunnel.rehearsal.plan.draft import Draft
from windtunnel.rehearsal.plan.model import Model

_UNKNOWN_TYPE = (
    "The installed transformers does not know the model type {type}. "
    "Upgrade it with `pip install -U transformers`, or name another environment with --python."
)
_FAILURES = {  # By words of the library's own error.
    "trust_remote_code": "{model} needs code from its own repository, which was not run. "
    "If you trust that code, add --trust-remote-code. A newer transformers may not need it.",
    "does not recognize this architecture": _UNKNOWN_TYPE,
    "Unrecognized model identifier": _UNKNOWN_TYPE,
    "Unknown model (": "The installed timm does not know the architecture of {model}. Upgrade it.",
    "for this kind of AutoModel": "transformers has no {task} model of the type {type}. Name another with --task.",
    "not found in the base model": "{model} has no layer that --lora-targets names. Leave that out to adapt them all.",
    "support gradient checkpointing": "{model} has no gradient checkpointing. Leave out --checkpointing.",
    "checkpointing not supported": "{model} has no gradient checkpointing. Leave out --checkpointing.",
    "does not support an attention implementation": "{model} lacks that kind of attention. Leave out --attention.",
}


def explain_failure(message: str, draft: Draft) -> InputError | None:
    """Where the script failed for a choice that the user can change."""
    facts = {"model": draft.model.name, "type": draft.model.config.get("model_type"), "task": draft.plan.task}
    return next((InputError(text.format(**facts)) for words, text in _FAILURES.items() if words in message), None)


def plan_findings(plan: Plan, model: Model) -> Iterator[Finding]:
    if model.config.get("quantization_config") and plan.adapter != "qlora":
        yield Finding(
            code=Code.PLAN_UNQUANTISED,
            severity="warning",
            message="The checkpoint is quantised, and the plan is for the same model with whole weights.",
            fix=Fix("For the quantised one, write a script that loads it and use `windtunnel run`."),
        )
    if plan.seq and model.longest_seq and plan.seq > model.longest_seq:
        yield Finding(
            code=Code.PLAN_BEYOND_CONTEXT,
            severity="warning",
            message=f"The model is made for at most {model.longest_seq:,} tokens. On more it does badly, or fails.",
        )
    if plan.precision == "fp16-true" and not (plan.inference or plan.adapter):
        yield Finding(
            code=Code.PLAN_FP16_WEIGHTS,
            severity="warning",
            message="Training fp16 weights without fp32 copies most often diverges.",
            fix=Fix("Use --precision fp16-mixed, or bf16-true."),
        )


def plan_assumptions(plan: Plan) -> Iterator[str]:
    yield "The job is our ordinary script, with random weights and data. --print-script prints it."
    builder = "Each rank" if plan.sharding else "It"
    yield f"{builder} builds the whole model on the host first. Loading it straight to the GPU takes less RAM."
    if plan.seq:
        yield "Every sequence has the full length. Padding needs a mask, which can mean a slower attention kernel."
    if plan.task == "vision-language":
        yield "Batches hold text only. The vision tower's weights count, but not its activations or its training."
    if plan.inference and plan.task in ("causal-lm", "vision-language", "seq2seq", "speech-seq2seq"):
        yield "A step reads whole sequences and fills the KV cache. Writing them token by token is slower, not larger."
