"""What a report says of the command around the process that it describes, and of a rehearsal that was cut short."""

from collections.abc import Iterator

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
    if failed := next((each for each in seen.others if each.failure is not None), None):
        file, line = users_line(failed.stack)
        yield Finding(
            code=Code.REST_NOT_REHEARSED,
            severity="warning",
            message=f"Later in the command `{failed.name}` failed, so its memory is unknown: {failed.failure}",
            fix=Fix("If it needs what the whole of an earlier process leaves behind, give --steps all."),
            file=file,
            line=line,
        )
    elif seen.child.ending == "rest-skipped":
        yield Finding(
            code=Code.REST_NOT_REHEARSED,
            severity="warning",
            message=f"The rest of the command was not run. A rehearsal follows {MAX_GPU_PROCESSES} processes that use "
            f"the GPU, and waits {MAX_SECONDS_BETWEEN_GPU_PROCESSES} s for the next.",
            fix=Fix("Rehearse the later commands by themselves."),
        )
    elif seen.child.ending == "left-waiting":
        message = "The rest of the command only waited, so it was ended. Any later lines were not run."
        yield Finding(code=Code.REST_NOT_REHEARSED, severity="warning", message=message)


def leaves_rest_unseen(seen: Attempt) -> bool:
    has_failure = any(each.failure is not None for each in seen.others)
    return has_failure or seen.child.ending in ("rest-skipped", "left-waiting")


def leaves_work_out(seen: Attempt) -> bool:
    """Whether the command spends time on the GPU that the totals do not count."""
    return any(each.peak_reserved_bytes for each in seen.others) or seen.child.ending == "rest-skipped"
