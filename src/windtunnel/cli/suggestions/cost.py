"""After `cost`."""

from collections.abc import Iterator
from dataclasses import replace

from windtunnel.cli.command_line import CommandLine
from windtunnel.core.hardware.links import USUAL_GPUS_PER_NODE
from windtunnel.core.results.cost import CostReport
from windtunnel.render.next_steps import NextStep


def after_cost(report: CostReport, typed: CommandLine) -> Iterator[NextStep]:
    line = typed if typed.has("--failure-every") else typed.setting("--failure-every", "typical")
    line = line if line.has("--checkpoint-time") else line.setting("--checkpoint-time", "2m")
    if line != typed:
        yield NextStep("To count failures, and checkpoints that take two minutes", line.words)
    elif not typed.has("--html"):
        yield NextStep("For a page to send", typed.setting("--html", "budget.html").words)
    plan = replace(typed.keeping("--gpu", "--gpu-file", "--tokens"), command="plan", arguments=("MODEL",))
    if (count := report.gpu_count or 1) > 1:
        count += -count % min(count, USUAL_GPUS_PER_NODE)
        plan = plan.setting("--gpus", str(count)).setting("--sharding", "fsdp")
    yield NextStep("To work out the utilisation from the model's config", plan.words)
