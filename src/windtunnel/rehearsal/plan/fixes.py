"""A finding's fix as plan's own options, where the advice speaks of a script's lines."""

from msgspec.structs import replace

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Change, Fix, join_fixes
from windtunnel.core.results.run import Plan


def with_options(finding: Finding, plan: Plan) -> Finding:
    """The finding with an option for each step of its fix. A step that has none stays, for the printed script."""
    if not finding.fix:
        return finding
    options: list[str] = []
    left = []
    for step in finding.fix.steps or [finding.fix]:
        if found := [option for change in step.changes if (option := _option_for(change, plan))]:
            options += found
        else:
            left.append(step)
    return replace(finding, fix=join_fixes(Fix(" ".join(options)), *left)) if options else finding


def _option_for(change: Change, plan: Plan) -> str | None:
    match change:
        case ("batch-size", int(size)) if plan.inference:
            return f"--batch-size {size}"
        case ("batch-size", int(size)):
            return f"--batch-size {size} --accumulate {plan.accumulate * -(-plan.batch_size // size)}"
        case ("checkpointing", _):
            return "--checkpointing"
        case ("8-bit-optimizer", _):
            return "--optimizer adamw-8bit"
        case ("bf16" | "fp16", _):
            return f"--precision {change.name}"
        case ("tf32", _) if plan.precision == "fp32":
            return "--precision tf32"
        case ("fused-attention", _) if plan.attention == "eager":
            return "--attention sdpa"
        case ("gpu", card):
            return f"--gpu {card}"
    return None
