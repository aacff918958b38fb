"""Linux's numbers for the system calls that the sandbox watches, from the kernel's tables for each processor."""

import os
import sys

# By name: the number on x86-64, and on AArch64, which lacks the older calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "close": (3, 57),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchownat": (260, 54),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "getxattr": (191, 8),
    "io_uring_setup": (425, 425),
    "kill": (62, 129),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lseek": (8, 62),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "newfstatat": (262, 79),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_send_signal": (424, 424),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "reboot": (169, 142),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "rt_sigqueueinfo": (129, 138),
    "seccomp": (317, 277),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setxattr": (188, 5),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
_PROCESSORS = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

PROCESSOR = os.uname().machine if sys.platform == "linux" else ""
_COLUMN, AUDIT_ARCH = _PROCESSORS.get(PROCESSOR, (0, 0))
SYSCALL_NUMBERS = {name: number for name, row in _NUMBERS.items() if AUDIT_ARCH and (number := row[_COLUMN])}
"""Empty on any other system."""
SYSCALL_NAMES = {number: name for name, number in SYSCALL_NUMBERS.items()}
