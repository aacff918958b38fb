"""What to tell the user of a script that was cut short."""

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.units.numbers import format_bytes, format_seconds
from windtunnel.runtime.child import ChildRun
from windtunnel.runtime.stack import users_place

_CAUSES = {
    "SIGKILL": "Most often the machine ran out of memory. Free some, or load less data.",
    "SIGBUS": "Most often /dev/shm is full, or a file that it had mapped was cut short.",
    "SIGABRT": "Native code gave up. Its reason is usually the last thing that the script printed.",
    "SIGILL": "A library uses instructions that this processor lacks.",
    "SIGFPE": "Native code divided by zero.",
}


def explain_cut(
    child: ChildRun, when: str, *, bad_access: str = "Native code read memory that is not there."
) -> NoVerdictError:
    """`when` says how far it had come, such as "after 3 steps". `bad_access` is the likely cause of a SIGSEGV."""
    if child.ending == "time-limit":
        message = (
            f"The time limit ended the script {when}, at {format_seconds(child.seconds)}. "
            "Raise --time-limit, or ask for fewer --steps."
        )
    elif child.ending == "memory-limit":
        message = (
            f"The script passed the limit of {format_bytes(child.host_memory_limit_bytes)} of this machine's own "
            f"memory {when}. Raise --host-memory, load less data, or build the model on the device."
        )
    elif child.ending == "exited":
        message = f"The script left abruptly with status {child.returncode} {when}, and its record is incomplete."
    elif cause := (_CAUSES | {"SIGSEGV": bad_access}).get(child.signal_name or ""):
        verb = "was killed by" if child.signal_name == "SIGKILL" else "crashed with"
        message = f"The script {verb} {child.signal_name} {when}. {cause}"
    else:
        message = f"The script was ended by {child.signal_name} {when}. Windtunnel did not send it."
    file, line = users_place(child.stack)
    return NoVerdictError(message, file=file, line=line)
