"""The Linux system calls that Python does not wrap."""

import contextlib
import errno
import os
import sys

PR_SET_NO_NEW_PRIVS = 38


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call into the C library. Raises OSError on failure, and where there is no Linux or no ctypes."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, f"{function} needs Linux")
    try:
        import ctypes
    except ImportError as error:
        raise OSError(errno.ENOSYS, f"{function} needs ctypes") from error
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, value: int) -> bool:
    """Set a property of this process. False where the system lacks it."""
    with contextlib.suppress(OSError):
        call("prctl", option, value, 0, 0, 0)
        return True
    return False
