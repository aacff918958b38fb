"""The backstop: the kernel refuses each write that was not diverted, in this process and all that it starts.

The constants are from the kernel's include/uapi/linux/landlock.h.
"""

import contextlib
import os
import struct
from collections.abc import Iterable

from . import kernel
from .layer import SHARED_MEMORY

# The same on x86, Arm, POWER, s390 and RISC-V. Alpha and MIPS, which have no torch, number them otherwise.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13  # From version 2, Linux 5.19. Before that, each move or link to another folder fails with EXDEV.
_TRUNCATE = 1 << 14  # From version 3, Linux 6.2. Before that, truncate() is never refused.
_FILE_RIGHTS = _WRITE_FILE | _TRUNCATE

DEVICES = "/dev"
_GPU_NAMES = ("nvidia", "kfd", "dri", "dxg")
"""NVIDIA's and AMD's, those for graphics, and that of WSL. A driver is used by opening one for writing."""


def confine(writable: Iterable[str], *, hides_gpus: bool) -> bool:
    """Refuse writes outside these paths from now on. False where the kernel cannot."""
    try:
        version = kernel.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
        rights = _WRITE_FILE | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
        ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
        for path in (*writable, SHARED_MEMORY):
            _allow(ruleset, path, rights if os.path.isdir(path) else rights & _FILE_RIGHTS)
        # Terminals, /dev/null and GPUs are opened for writing, and CUDA names its threads through /proc.
        for path in (*(_other_devices() if hides_gpus else [DEVICES]), "/proc", *_redirected_output()):
            _allow(ruleset, path, rights & _FILE_RIGHTS)
        kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
        kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    return True


def gpu_devices() -> list[str]:
    return [f"{DEVICES}/{name}" for name in os.listdir(DEVICES) if name.startswith(_GPU_NAMES)]


def _other_devices() -> list[str]:
    paths = (f"{DEVICES}/{name}" for name in os.listdir(DEVICES) if not name.startswith(_GPU_NAMES))
    return [path for path in paths if not os.path.islink(path)]  # A link may lead to a real file.


def _redirected_output() -> list[str]:
    """The files that `> log` made our output, which a script may open again as /dev/stdout."""
    return list(filter(os.path.isfile, ("/proc/self/fd/1", "/proc/self/fd/2")))


def _allow(ruleset: int, path: str, rights: int) -> None:
    with contextlib.suppress(OSError):  # A path that is absent stays closed.
        descriptor = os.open(path, os.O_PATH)
        kernel.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
