"""What to run after `oom`."""

from collections.abc import Sequence

from windtunnel.core.hardware import all_gpus
from windtunnel.core.results.oom import ExplainedFailure, OomReport
from windtunnel.render.next_steps import NextStep

_SAME_SIZE = 0.02
_READINGS = NextStep(
    "To find the largest batch, from what two smaller ones use",
    ["oom", "--reading", "GPU:BATCH:MEMORY", "--reading", "GPU:BATCH:MEMORY"],
)
_DOCTOR = NextStep("To check that this machine's GPU and stack work", ["doctor"])


def next_steps(report: OomReport, card: Sequence[str]) -> list[NextStep]:
    failure, codes = report.failure, {finding.code for finding in report.findings}
    if report.readings:
        if codes & {"preallocated-pool", "too-few-readings", "readings-disagree"}:
            return [_READINGS]
        card = card or ["--gpu", report.readings[-1].gpu]
        return [NextStep("To find the exact batch of a PyTorch script", ["run", *card, "--fit=--batch-size", "SCRIPT"])]
    if codes & {"host-memory", "shared-memory"}:
        rehearse = NextStep("To see how much of the host a PyTorch script needs", ["run", *card, _script(failure)])
        return [rehearse, _DOCTOR] if "host-memory" in codes else [rehearse]
    if "vllm-cache" in codes:
        return [NextStep("To look for a larger card", ["gpus"])]
    if failure and failure.framework != "pytorch":
        return [_READINGS if report.cause.kind in ("too-large", "fragmentation") else _DOCTOR]
    return _rehearsals(report, card)


def _rehearsals(report: OomReport, card: Sequence[str]) -> list[NextStep]:
    failure, kind = report.failure, report.cause.kind
    like = None if card else _card_of_size(failure.capacity_bytes if failure else None)
    run, script = ["run", *(card or ["--gpu", like or "NAME"])], _script(failure)
    where = "on a virtual card of this size" if like else "without a GPU"
    if kind == "fragmentation":
        return [NextStep(f"To try the allocator's setting {where}", [*run, "--try", "expandable-segments", script])]
    if kind == "other-process":
        return [NextStep(f"To see what the job needs by itself, {where}", [*run, script])]
    question = "what would save memory" if report.snapshot else "what holds the memory"
    holders = NextStep(f"To see {question}, {where}", [*run, script])
    if kind != "too-large":
        return [holders]
    if failure and failure.stage:
        return [holders, NextStep("To find a card that it fits", ["run", "--compare", script])]
    return [holders, NextStep("To find the largest batch", [*run, "--fit=--batch-size", script])]


def _script(failure: ExplainedFailure | None) -> str:
    return (failure and failure.script) or "SCRIPT"


def _card_of_size(capacity_bytes: int | None) -> str | None:
    """A message gives the card's size and not its name. Cards of one size fit much the same jobs."""
    if not capacity_bytes:
        return None
    nearest = min(all_gpus(), key=lambda gpu: abs(gpu.capacity_bytes - capacity_bytes))
    return nearest.id if abs(nearest.capacity_bytes / capacity_bytes - 1) <= _SAME_SIZE else None
