"""From a script to its report."""

from dataclasses import dataclass

from msgspec.structs import replace

from windtunnel.analysis.memory import assess_memory
from windtunnel.analysis.timing import estimate_time, time_assumptions
from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.common import by_severity
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.run import Environment, Memory, RunReport, StoppedBy
from windtunnel.core.trace.entries import Alloc
from windtunnel.core.trace.notes import NotReached
from windtunnel.rehearsal.attempt import Attempt, InterruptedAttempt, Output, Setup, count_recovered, positions_with
from windtunnel.rehearsal.failures import find_failure
from windtunnel.rehearsal.progress import SILENT, Progress
from windtunnel.rehearsal.report.command import command_findings, find_unseen_rest
from windtunnel.rehearsal.report.coverage import (
    coverage_findings,
    describe_coverage,
    weigh_projections,
)
from windtunnel.rehearsal.report.findings import memory_findings, note_findings, recovery_findings
from windtunnel.rehearsal.report.guesses import notable_guesses
from windtunnel.rehearsal.report.libraries import (
    compile_findings,
    library_assumptions,
    library_findings,
    list_assumptions,
)
from windtunnel.rehearsal.report.ranks import assess_host, describe_ranks, world_assumptions, world_findings
from windtunnel.rehearsal.report.whole_run import add_cost, growth_horizon
from windtunnel.rehearsal.settling import as_seen, settled_attempt

_STOPPED_BY: dict[str, StoppedBy] = {
    "steady": "steady", "steps": "steps", "script-ended": "script-ended", "growth": "growth", "budget": "budget",
    "time-limit": "time-limit", "memory-limit": "memory-limit", "interrupted": "interrupt",
}  # fmt: skip


@dataclass(frozen=True)
class Rehearsed:
    """The attempt that a report rests on."""

    setup: Setup
    seen: Attempt
    failure_position: int | None
    """In its trace, the allocation that a real card would refuse and the script not recover from."""


class _PartialError(NoVerdictError):
    def __init__(self, error: NoVerdictError, seen: Attempt) -> None:
        super().__init__(str(error), file=error.file, line=error.line)
        self.seen = seen


def rehearse(setup: Setup, output: Output = "none") -> RunReport:
    """`output` is where the script's own output goes."""
    return report_on(observe(setup, output))


def observe(setup: Setup, output: Output = "none", progress: Progress = SILENT) -> Rehearsed:
    setup, first = settled_attempt(setup, output, progress)
    errors, recovered = positions_with(first, "refused"), count_recovered(first)
    if recovered == len(errors):
        if failure := find_failure(first, setup):
            raise _PartialError(failure, first) if first.is_partial and isinstance(failure, NoVerdictError) else failure
        return Rehearsed(setup, first, None)
    # Only now is it known that the script does not catch this error. So it runs again, and is let past it.
    progress.begin("again, past the out-of-memory error, to find the whole need")
    setup, second = settled_attempt(setup, "none", progress, errors_to_raise=recovered)
    if overflows := positions_with(second, "overflowed"):
        return Rehearsed(setup, second, overflows[0])
    return Rehearsed(setup, first, errors[recovered])


def observe_so_far(setup: Setup, output: Output, progress: Progress) -> Rehearsed:
    """As `observe`, but a limit or Ctrl-C keeps what was seen, if the GPU was used by then."""
    try:
        return observe(setup, output, progress)
    except (_PartialError, InterruptedAttempt) as cut:
        if not cut.seen.is_partial or not cut.seen.all(Alloc):
            raise
        return Rehearsed(as_seen(setup, cut.seen), cut.seen, next(iter(positions_with(cut.seen, "overflowed")), None))


def report_on(rehearsed: Rehearsed) -> RunReport:
    setup, seen, failure_position = rehearsed.setup, rehearsed.seen, rehearsed.failure_position
    is_complete = find_failure(seen, setup) is None and failure_position not in positions_with(seen, "refused")
    stopped_by = _STOPPED_BY[seen.end.reason] if seen.end and is_complete else "failure"
    if seen.is_partial and failure_position is None:
        stopped_by = _STOPPED_BY[seen.child.ending]
    memory = weigh_projections(seen, assess_memory(seen.trace, setup.gpu, failure_position))
    time = estimate_time(seen.trace, setup.gpu, interconnect=setup.interconnect)
    horizon = growth_horizon(seen, time, setup.world.gpus, setup.terms.length) if memory.growth else 0
    is_over = stopped_by == "script-ended" and find_unseen_rest(seen) is None
    if memory.fits and not is_over and _could_be_reversed(seen, memory, horizon):
        memory = replace(memory, fits=None)
    # Memory that grows past the card has no peak to give, and its need is only where the rehearsal stopped.
    has_peak = is_complete and not (stopped_by == "growth" and memory.fits is False)
    caught = [each for each in positions_with(seen, "refused") if failure_position is None or each < failure_position]
    findings = [
        *command_findings(seen),
        *memory_findings(seen, memory, horizon, is_complete=has_peak),
        *recovery_findings(seen, caught),
        *world_findings(seen, setup.world, is_complete=is_complete),
        *coverage_findings(seen, memory),
        *note_findings(seen),
        *compile_findings(seen),
        *library_findings(seen, memory),
        *notable_guesses(seen),
    ]
    report = RunReport(
        findings=by_severity(findings),
        gpu=setup.gpu.id,
        gpu_name=setup.gpu.name,
        gpu_count=setup.world.gpus,
        ranks=describe_ranks(seen, setup.world),
        steps_observed=len(seen.steps.ends),
        step_kind=seen.steps.kind,
        stopped_by=stopped_by,
        memory=replace(memory, is_narrow=memory.is_narrow and has_peak),
        time=time,
        cost=Cost(),
        host=assess_host(seen, setup.world),
        assumptions=[
            *describe_coverage(seen),
            *list_assumptions(seen, setup),
            *world_assumptions(seen, setup.world),
            *library_assumptions(seen),
            *time_assumptions(time),
        ],
        environment=_environment(seen, setup),
        guard=seen.child.guard,
    )
    return add_cost(report, seen, setup.gpu, setup.terms)


def _environment(seen: Attempt, setup: Setup) -> Environment:
    """A shell script may have activated another than the one that it was started in."""
    if (process := seen.process) is None:
        return setup.interpreter.as_environment()
    return Environment(
        python=process.python, python_version=process.python_version, torch_version=process.torch_version
    )


def _could_be_reversed(seen: Attempt, memory: Memory, horizon_steps: int) -> bool:
    """Memory is on its way to the card's size, or the training never began."""
    is_filling = memory.growth is not None and memory.growth.overflow_step < horizon_steps
    awaits_update = any(note.what == "optimizer" for note in seen.all(NotReached))
    is_unsettled = seen.end is not None and seen.end.reason == "budget"
    may_train_later = awaits_update or (seen.steps.kind != "backward" and find_unseen_rest(seen) is not None)
    return seen.is_partial or is_filling or is_unsettled or (may_train_later and seen.steps.kind != "optimizer")
