"""An attempt, with what our own interference did to it set right."""

from dataclasses import replace

from windtunnel.core.trace.entries import End
from windtunnel.core.trace.notes import SkippingAhead, SkippingStopped
from windtunnel.core.trace.trace import Trace
from windtunnel.core.world import check_rank
from windtunnel.rehearsal.attempt import Attempt, Output, Setup
from windtunnel.rehearsal.peers import attempt_with_peers
from windtunnel.rehearsal.progress import Progress
from windtunnel.rehearsal.report.compiled import compile_failure
from windtunnel.rehearsal.report.ranks import is_alone

_NOT_OUR_STOP = ("script-ended", "failed", "unrehearsable")


def settled_attempt(
    setup: Setup, output: Output, progress: Progress, errors_to_raise: int | None = None
) -> tuple[Setup, Attempt]:
    """Where compiled code cannot be rehearsed, it runs eagerly, and the setup that is returned says so."""
    seen = settle_skipping(attempt_with_peers(setup, output, errors_to_raise))
    if setup.compile_failure is None and (reason := compile_failure(seen)):
        progress.begin("again, without torch.compile", is_silent=output == "none")
        return settled_attempt(replace(setup, compile_failure=reason), output, progress, errors_to_raise)
    return as_seen(setup, seen), seen


def as_seen(setup: Setup, seen: Attempt) -> Setup:
    """With the ranks that the command has started."""
    if (process := seen.process) is None:
        return setup
    world = replace(
        setup.world,
        rank=process.rank,
        gpus=process.gpus,
        gpus_per_node=process.gpus_per_node,
        is_launched=process.is_launched,
    )
    # CUDA_VISIBLE_DEVICES may list several GPUs for a script that uses one.
    if world.machine.is_open and not process.is_launched and not process.is_in_slurm and is_alone(seen):
        world = replace(world, gpus=1, gpus_per_node=1)
    if seen.steps.ends:
        check_rank(world.rank, world.gpus)
    return replace(setup, world=world)


def settle_skipping(attempt: Attempt) -> Attempt:
    """Once epochs are cut short, the script's end is not its true one, and a failure may be of our making."""
    began, end = attempt.all(SkippingAhead), attempt.end
    if not began or attempt.is_partial or (end and end.reason not in _NOT_OUR_STOP):
        return attempt
    entries = [entry for entry in attempt.trace if entry is not end]
    if end is None:
        entries.append(SkippingStopped("abrupt"))
    elif end.reason != "script-ended" and "StopIteration" not in end.message:
        entries.append(SkippingStopped("failed", next(iter(end.message.splitlines()), ""), end.stack))
    reason = began[0].reason
    return replace(attempt, trace=Trace([*entries, end._replace(reason=reason, message="") if end else End(reason)]))
