"""The job that a plan stands for, above its report."""

from rich.console import Console

from windtunnel.core.results.plan import Plan, PlanReport
from windtunnel.render.terminal import labelled, plain

_SHARDINGS = {"ddp": "DDP", "zero2": "FSDP without resharding (ZeRO-2)", "fsdp": "FSDP", "hybrid": "FSDP in each node"}


def show_plan(console: Console, report: PlanReport) -> None:
    plan = report.plan
    job = {"lora": "LoRA fine-tuning", "qlora": "QLoRA fine-tuning", None: "Training"}[plan.adapter]
    console.print(plain(f"{'Inference' if plan.inference else job} of {plan.model} ({plan.task})", "bold"))
    size = f"{plan.seq:,} tokens" if plan.seq else f"{plan.image_size} pixels square"
    parts = [
        size if report.compare and report.fit else f"batches of {plan.batch_size:,} at {size}",
        plan.accumulate > 1 and f"{plan.accumulate} batches a step",
        _describe_precision(plan),
        plan.adapter and f"rank {plan.lora_rank} on {', '.join(plan.lora_targets or ['all linear layers'])}",
        plan.optimizer,
        plan.checkpointing and "activation checkpointing",
        plan.sharding and _SHARDINGS[plan.sharding],
        plan.attention and f"{plan.attention} attention",
        plan.compile and "compiled",
    ]
    console.print(labelled([("  Job", "; ".join(part for part in parts if part))]))


def _describe_precision(plan: Plan) -> str:
    half, _, kind = plan.precision.partition("-")
    half = "bf16 (fp16 before Ampere)" if half == "auto" else half
    if plan.adapter == "qlora":
        return f"4-bit weights, computing in {half}"
    return {"mixed": f"fp32 weights, computing in {half}", "true": f"weights in {half}"}.get(kind, half)
