"""The filter that makes the kernel ask the parent about each call by which a process could reach outside the job.

The constants are from the kernel's include/uapi/linux/seccomp.h and filter.h.
"""

import contextlib
import errno
import os
import re
import struct

from ...core.syscalls import AUDIT_ARCH, SYSCALL_NUMBERS
from . import kernel
from .parent import UNFILTERED, Parent

_OLDEST_LINUX = (5, 9)
"""From which the parent can put a socket of its own in place of the job's."""
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK, _ABSENT = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16

# By call: the argument and the value with which it cannot reach outside.
_ASKED: dict[str, tuple[int, int] | None] = {
    "connect": None,
    "sendto": (5, 0),  # No address.
    "sendmsg": (2, UNFILTERED),
    "sendmmsg": None,
    "kill": (1, 0),  # No signal.
    "rt_sigqueueinfo": (1, 0),
    "pidfd_send_signal": (1, 0),
    "reboot": None,
}


def confine(parent: Parent) -> bool:
    """For this process and all that it starts. False where the kernel cannot."""
    if not AUDIT_ARCH or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_LINUX:
        return False
    if not parent.ask("can-read-memory")[0]:
        return False
    line = parent.dial()  # Now, since nobody would answer the filter's question about this.
    if (listener := _install()) is None:
        line.close()
        return False
    parent.ask_on(line, "answer-calls", listener)
    os.close(listener)
    return True


def _install() -> int | None:
    import ctypes

    program = _program()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
    # From Linux 5.19, a signal need not cut short a call that the parent is judging.
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
        with contextlib.suppress(OSError):
            return kernel.call("syscall", SYSCALL_NUMBERS["seccomp"], _SET_MODE_FILTER, flags, header)
    return None


def _program() -> list[tuple[int, int, int, int]]:
    """Classic BPF. A jump holds how many instructions to skip if equal, and if not."""
    program = [
        (_LOAD, 0, 0, _ARCH),
        (_JUMP_IF_EQUAL, 1, 0, AUDIT_ARCH),
        (_RETURN, 0, 0, _ABSENT),
        (_LOAD, 0, 0, _NUMBER),
    ]
    # A ring would carry connections past the filter. Its users fall back on plain calls.
    program += [(_JUMP_IF_EQUAL, 0, 1, SYSCALL_NUMBERS["io_uring_setup"]), (_RETURN, 0, 0, _ABSENT)]
    for name, harmless in _ASKED.items():
        verdict = [(_RETURN, 0, 0, _ASK)]
        if harmless:
            position, value = harmless
            test = [(_LOAD, 0, 0, _ARGUMENTS + 8 * position), (_JUMP_IF_EQUAL, 0, 1, value), (_RETURN, 0, 0, _ALLOW)]
            verdict = test + verdict
        program += [(_JUMP_IF_EQUAL, 0, len(verdict), SYSCALL_NUMBERS[name]), *verdict]
    return [*program, (_RETURN, 0, 0, _ALLOW)]
