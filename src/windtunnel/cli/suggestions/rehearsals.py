"""After `run` and `plan`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from windtunnel.cli.command_line import CommandLine
from windtunnel.core.hardware import find_gpu
from windtunnel.core.results.plan import PlanReport
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal.fit.option import find_varied, likely_batch_option
from windtunnel.rehearsal.world import World
from windtunnel.render.next_steps import NextStep
from windtunnel.runtime import Job

_MOST = 2
_SAVED_BY_4_BITS = 0.75
_ASKED_ONCE = (
    "--fit", "--fit-max", "--try", "--compare", "--cards", "--global-batch",
    "--html", "--snapshot", "--timeline", "--detail",
)  # fmt: skip
_OF_THE_MODEL = (
    "--batch-size", "--batch", "--seq", "--image-size", "--accumulate", "--precision", "--optimizer", "--lora",
    "--qlora", "--lora-rank", "--lora-targets", "--checkpointing", "--sharding", "--attention", "--compile",
    "--inference", "--task", "--trust-remote-code", "--gpus", "--gpus-per-node", "--python",
)  # fmt: skip
_LARGEST = "To find the largest batch that fits"


def after_run(report: RunReport, typed: CommandLine, job: Job, world: World, searched: str | None) -> list[NextStep]:
    """`searched` is what `--fit` was given."""
    line, value = typed.without(*_ASKED_ONCE), _chosen_value(report)
    arguments = find_varied(searched, job.arguments).arguments(value) if searched and value else job.arguments
    start = line.arguments[: len(line.arguments) - len(job.arguments)]
    # A launcher's line may have been pasted as one word, and would insist on its own count.
    is_recounted = report.cheapest and report.compare[0].gpu_count != report.gpu_count
    if is_recounted or (*start, *job.arguments) != line.arguments:
        start = job.target_words
        line = line.setting("--gpus", str(world.gpus)) if world.gpus > 1 else line
    line = replace(line, arguments=(*start, *arguments))
    return list(islice(_after_run(report, line, world, None if searched else likely_batch_option(job)), _MOST))


def _after_run(report: RunReport, line: CommandLine, world: World, batch_option: str | None) -> Iterator[NextStep]:
    if report.compare:
        if report.cheapest:
            count = report.compare[0].accumulation_steps or 1
            edit = f", once the script accumulates {count} batches" * (count > 1)
            yield NextStep(f"For the whole report on that card{edit}", _on_cheapest(report, line).words)
        else:
            yield NextStep(f"To see what holds it back on {report.gpu}", line.setting("--detail").words)
        return
    if report.memory.fits is None and report.stopped_by != "script-ended":
        yield NextStep("To rehearse the script to its end", line.setting("--steps", "all").words)
    if any(each.after and each.after.fits for each in report.tried):
        yield NextStep("Once you have made that change, to check the script itself", line.words)
    elif change := _best_change(report):
        yield NextStep("To rehearse that advice with no edit", line.setting("--try", change).words)
    if batch_option:
        yield NextStep(_LARGEST, line.setting(f"--fit={batch_option}").words)
    yield _compare(report, line)
    if report.memory.fits and not world.is_launched:
        measure = replace(line.keeping("--python"), command="measure")
        yield NextStep("On the real card, to check these figures", measure.words)


def after_plan(report: PlanReport, typed: CommandLine) -> list[NextStep]:
    line = typed.without(*_ASKED_ONCE)
    if report.fit and (value := _chosen_value(report)):
        line = line.without("--batch" if report.fit.option == "--batch-size" else "")
        line = line.setting(report.fit.option, str(value))
    return list(islice(_after_plan(report, line), _MOST))


def _after_plan(report: PlanReport, line: CommandLine) -> Iterator[NextStep]:
    plan, parts = report.plan, report.memory.by_category
    if report.cheapest:
        line = _on_cheapest(report, line)
        if count := report.compare[0].accumulation_steps:
            line = line.setting("--accumulate", str(count))
        yield NextStep("For the whole report on that card", line.words)
    elif report.memory.fits is False:
        if not report.fit and plan.batch_size > 1:
            yield NextStep(_LARGEST, line.setting("--fit=--batch-size").words)
        if not plan.checkpointing and not plan.inference and _could_do(report, parts.activations_bytes):
            yield NextStep("To recompute activations instead of keeping them", line.setting("--checkpointing").words)
        if plan.adapter == "lora" and _could_do(report, _SAVED_BY_4_BITS * parts.parameters_bytes):
            yield NextStep("To keep the frozen weights in 4 bits", line.without("--lora").setting("--qlora").words)
        elif plan.sharding in (None, "ddp") and not plan.adapter and not plan.inference:
            sharded = line.setting("--gpus", str(max(report.gpu_count, 8))).setting("--sharding", "fsdp")
            yield NextStep("To shard it across GPUs", sharded.words)
    elif not report.fit and not report.compare:
        yield NextStep(_LARGEST, line.setting("--fit=--batch-size").words)
    if not report.compare:
        yield _compare(report, line)
    yield NextStep("For a script to start from", line.keeping(*_OF_THE_MODEL).setting("--print-script").words)


def _could_do(report: RunReport, saved_bytes: float) -> bool:
    return report.memory.needed_bytes - saved_bytes < report.memory.capacity_bytes


def _chosen_value(report: RunReport) -> int | None:
    if report.cheapest:
        return report.compare[0].micro_batch
    return (report.fit.recommended or report.fit.reported_value) if report.fit else None


def _best_change(report: RunReport) -> str | None:
    """Of a job that does not fit, only what would make it fit."""
    findings = [each for each in report.findings if each.severity != "info" and not report.tried]
    wanted = findings if report.memory.fits else [each for each in findings if each.code == "how-to-fit"]
    return next((each.gain.change for each in wanted if each.gain and each.gain.change), None)


def _compare(report: RunReport, line: CommandLine) -> NextStep:
    purpose = "To find a card that it fits on" if report.memory.fits is False else "To find the cheapest card"
    # In a comparison, a price names its card.
    line = line.without("--calibration", *["--price"] * line.has("--gpu-file"))
    options = (_naming(report.gpu, each) for each in line.options)
    return NextStep(purpose, replace(line, options=tuple(options)).setting("--compare").words)


def _naming(gpu: str, option: tuple[str, ...]) -> tuple[str, ...]:
    name, _, value = "=".join(option).partition("=")
    return (name, f"{gpu}={value}") if name == "--price" and "=" not in value else option


def _on_cheapest(report: RunReport, line: CommandLine) -> CommandLine:
    best = report.compare[0]
    if best.gpu != report.gpu:
        if not find_gpu(best.gpu).nvlink_bytes_per_second and "nvlink" in str(line.keeping("--interconnect").options):
            line = line.without("--interconnect")
        line = line.without("--gpu-file").setting("--gpu", best.gpu)
    return line if best.gpu_count == report.gpu_count else line.setting("--gpus", str(best.gpu_count))
