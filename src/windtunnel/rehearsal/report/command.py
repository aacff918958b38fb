"""What a report says of the command around the process that it describes, and of a rehearsal that was cut short."""

from collections.abc import Iterator
from functools import partial

from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.shared import users_line
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.failures import explain_cut_short
from windtunnel.runtime.watch import MAX_GPU_PROCESSES, MAX_SECONDS_BETWEEN_GPU_PROCESSES

_MAX_NAMED = 3


def command_findings(seen: Attempt) -> Iterator[Finding]:
    if downloads := {each.target: each.allow for each in seen.child.guard.held_back if each.kind == "download"}:
        target, allow = next(iter(downloads.items()))
        more = f" and {len(downloads) - 1} more" if len(downloads) > 1 else ""
        yield Finding(
            code=Code.DOWNLOAD_HELD_BACK,
            severity="warning",
            message=f"Once training had begun, the job read from {target}{more}, and did not get the real answer. "
            "If its work depends on that answer, so do these figures.",
            fix=Fix(f"If it is a download and not a report of results, give {allow}."),
        )
    if seen.is_partial:
        why = explain_cut_short(seen)
        message = f"These figures are partial, and memory may yet rise. {why}"
        yield Finding(code=Code.PARTIAL, severity="warning", message=message, file=why.file, line=why.line)
        return
    if fitting := [each for each in seen.others if each.peak_reserved_bytes and not each.failure]:
        named = [f"`{each.name}` ({format_bytes(each.peak_reserved_bytes)} reserved)" for each in fitting[:_MAX_NAMED]]
        more = f" and {len(fitting) - _MAX_NAMED} more" if len(fitting) > _MAX_NAMED else ""
        yield Finding(
            code=Code.OTHER_PROCESSES,
            severity="warning",
            message=f"The command also uses the GPU in {', '.join(named)}{more}. That fits too, but the figures and "
            "the totals are of one process alone.",
            fix=Fix("Rehearse each of them by itself for its own time and cost."),
        )
    if rest := find_unseen_rest(seen):
        yield rest


def find_unseen_rest(seen: Attempt) -> Finding | None:
    """What kept the command from its true end, after the process that the report describes."""
    child, finding = seen.child, partial(Finding, code=Code.REST_NOT_REHEARSED, severity="warning")
    whole = Fix("If it needs what the whole of an earlier process leaves behind, give --steps all.")
    if failed := next((each for each in seen.others if each.failure is not None), None):
        file, line = users_line(failed.stack)
        message = f"Later in the command `{failed.name}` failed, so its memory is unknown: {failed.failure}"
        return finding(message=message, fix=whole, file=file, line=line)
    if child.ending == "rest-skipped":
        message = (
            f"The rest of the command was not run. A rehearsal follows {MAX_GPU_PROCESSES} processes that use the GPU, "
            f"and waits {MAX_SECONDS_BETWEEN_GPU_PROCESSES} s for the next."
        )
        return finding(message=message, fix=Fix("Rehearse the later commands by themselves."))
    if child.ending == "left-waiting":
        return finding(message="The rest of the command only waited, so it was ended. Any later lines were not run.")
    if seen.process is None or seen.process.is_main:
        return None
    if child.ending == "crashed" or (child.ending == "exited" and child.returncode):
        how = f"crashed with {child.signal_name}" if child.signal_name else f"exited with status {child.returncode}"
        return finding(message=f"Later the command {how}, so some of it may not have run.", fix=whole)
    if child.left_processes and seen.steps.kind not in ("optimizer", "backward"):
        return finding(message="The command left processes in the background, which were stopped before any trained.")
    return None


def leaves_work_out(seen: Attempt) -> bool:
    """Whether the command spends time on the GPU that the totals do not count."""
    return any(each.peak_reserved_bytes for each in seen.others) or seen.child.ending == "rest-skipped"
