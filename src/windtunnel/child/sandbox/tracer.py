"""Diverts the writes of other programs than Python where there is no overlay, as in an unprivileged container.

A process of ours traces the command, and changes the paths in its system calls so that it sees the same layer as
`redirect` shows to Python. A Python process says when `redirect` has taken over, and then runs at full speed. The
constants are from the kernel's include/uapi/linux/ptrace.h.
"""

import contextlib
import errno
import os
import posix
import signal
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from ...core.scratch import TRACER_NAME
from ...core.syscalls import AUDIT_ARCH, PROCESSOR, SYSCALL_NAMES
from ..processes import is_resource_tracker
from . import kernel
from .layer import Layer, error, mode_of
from .parent import RELEASE
from .redirect import Redirector, Use

_CONTINUE, _SYSCALL, _GET_EVENT, _GET_REGISTERS, _SET_REGISTERS = 7, 24, 0x4201, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN, _GET_SYSCALL = 0x4206, 0x4207, 0x4208, 0x420E
_OPTIONS = 0x1F
"""Mark the stops at system calls, and follow fork, vfork, clone and exec."""
_SET_OPTIONS, _EXIT_KILL = 0x4200, 1 << 20
_FORKS, _EXEC, _STOP = (1, 2, 3), 4, 128
_ENTRY = 1
_WAIT_ALL = 0x40000000
_PR_SET_NAME, _PR_SET_PTRACER = 15, 0x59616D61
_SYSCALL_INFO = struct.Struct("=B3xIQQQ6Q")
# Among the general registers: the six arguments, and the result.
_REGISTERS = {"x86_64": ((14, 13, 12, 7, 9, 8), 10), "aarch64": ((0, 1, 2, 3, 4, 5), 0)}
_RED_ZONE_BYTES, _MAX_PATH_BYTES = 128, 4096
_AT_CWD, _AT_NO_FOLLOW, _AT_REMOVE_FOLDER, _RENAME_NO_REPLACE = -100, 0x100, 0x200, 1
_NOWHERE = (1 << 64) - 1

_PROBE = "/windtunnel-traces"


class _PathArgument(NamedTuple):
    position: int
    """A call that takes a folder's descriptor has that just before."""
    use: Use
    follows: bool = True
    flags: int | None = None
    """The position of flags that may say not to follow a link."""


_PATHS = {
    **dict.fromkeys(("stat", "access", "chdir", "execve", "statfs", "getxattr", "listxattr"), _PathArgument(0, "read")),
    **dict.fromkeys(("lstat", "readlink", "lgetxattr", "llistxattr"), _PathArgument(0, "read", False)),
    **dict.fromkeys(("newfstatat", "faccessat2"), _PathArgument(1, "read", flags=3)),
    "faccessat": _PathArgument(1, "read"),
    "statx": _PathArgument(1, "read", flags=2),
    "execveat": _PathArgument(1, "read", flags=4),
    "readlinkat": _PathArgument(1, "read", False),
    **dict.fromkeys(("chmod", "chown", "truncate", "utime", "utimes"), _PathArgument(0, "change")),
    **dict.fromkeys(("setxattr", "removexattr"), _PathArgument(0, "change")),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _PathArgument(0, "change", False)),
    **dict.fromkeys(("utimensat", "fchmodat2"), _PathArgument(1, "change", flags=3)),
    "fchmodat": _PathArgument(1, "change"),
    "fchownat": _PathArgument(1, "change", flags=4),
    **dict.fromkeys(("mkdir", "mknod"), _PathArgument(0, "replace", False)),
    **dict.fromkeys(("mkdirat", "mknodat", "symlink"), _PathArgument(1, "replace", False)),
    "symlinkat": _PathArgument(2, "replace", False),
}


def start(layer: Layer) -> bool:
    """Have this process traced, with all that it starts. False where the system forbids that."""
    if not AUDIT_ARCH:
        return False
    traced = os.getpid()
    (from_tracer, to_traced), (from_traced, to_tracer) = os.pipe(), os.pipe()
    if (middle := os.fork()) == 0:
        try:
            if os.fork() == 0:  # Twice, so that the command has no child that it knows nothing of.
                _become_tracer(traced, layer, to_traced, from_traced)
        finally:
            os._exit(0)
    os.close(to_traced)
    os.waitpid(middle, 0)
    if tracer := int(os.read(from_tracer, 32) or 0):
        kernel.prctl(_PR_SET_PTRACER, tracer)  # Yama otherwise lets only an ancestor trace.
        os.write(to_tracer, b"!")
        os.read(from_tracer, 1)
    for descriptor in (from_tracer, from_traced, to_tracer):
        os.close(descriptor)
    if not (works := posix.access(_PROBE, os.F_OK)) and tracer:
        with contextlib.suppress(OSError):
            os.kill(tracer, signal.SIGKILL)
    return works


def _become_tracer(traced: int, layer: Layer, to_traced: int, from_traced: int) -> None:
    os.setsid()
    kernel.call("prctl", _PR_SET_NAME, TRACER_NAME.encode(), 0, 0, 0)
    os.write(to_traced, str(os.getpid()).encode())
    os.read(from_traced, 1)
    tracer = _Tracer(layer, traced)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.closerange(0, min(os.sysconf("SC_OPEN_MAX"), 4096))  # Among them the command's output, which a reader waits on.
    tracer.run()


class _Call:
    """A system call at its entry."""

    def __init__(self, pid: int, name: str, arguments: list[int], stack: int) -> None:
        self.pid, self.name, self.arguments, self._stack = pid, name, arguments, stack
        self.changed: dict[int, int] = {}
        """New values of arguments."""
        self.result: int | None = None

    def number(self, position: int) -> int:
        return (self.arguments[position] + (1 << 31)) % (1 << 32) - (1 << 31)

    def read(self, address: int, count: int) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), count, address)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), data, address)

    def text(self, position: int) -> str:
        address = self.arguments[position]
        return os.fsdecode(self.read(address, _MAX_PATH_BYTES).partition(b"\0")[0]) if address else ""

    def replace_text(self, position: int, text: str) -> None:
        data = os.fsencode(text) + b"\0"
        self.changed[position] = address = (self._stack - _RED_ZONE_BYTES - len(data)) & ~15
        self.write(address, data)

    def finish(self, result: int) -> None:
        """The kernel is given arguments that it can only refuse, and its answer is replaced."""
        self.changed, self.result = {0: _NOWHERE, 1: _NOWHERE}, result


class _Tracer:
    def __init__(self, layer: Layer, first: int) -> None:
        import ctypes

        self._view = _View(layer)
        self._ptrace: Callable[..., int] = ctypes.CDLL(None).ptrace
        self._ptrace.argtypes = [ctypes.c_long] * 4
        self._buffer = ctypes.create_string_buffer(512)
        self._address = ctypes.addressof(self._buffer)
        self._vector = (ctypes.c_long * 2)(self._address, 0)
        self._vector_address = ctypes.addressof(self._vector)
        self._is_watched = {first: True}
        """By thread: whether it stops at each system call."""
        self._early: set[int] = set()
        """Those that stopped before their parent told of them."""
        self._open_calls: dict[int, _Call] = {}
        self._is_proven = False
        if self._ptrace(_SEIZE, first, 0, _OPTIONS) or self._ptrace(_INTERRUPT, first, 0, 0):
            raise PermissionError("ptrace is not allowed")

    def run(self) -> None:
        """Until no process is left to trace."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, _WAIT_ALL)
                if not os.WIFSTOPPED(status):
                    self._forget(pid)
                    self._is_watched.pop(pid, None)
                elif pid not in self._is_watched and status >> 16 != _EXEC:
                    self._early.add(pid)
                else:
                    self._handle_stop(pid, os.WSTOPSIG(status), status >> 16)

    def _handle_stop(self, pid: int, number: int, event: int) -> None:
        passed_on = 0
        if number == signal.SIGTRAP | 0x80:
            self._handle_call(pid)
        elif event in _FORKS and not self._ptrace(_GET_EVENT, pid, 0, self._address):
            child = struct.unpack_from("=Q", self._buffer)[0]
            self._is_watched[child] = self._is_watched[pid]
            if child in self._early:
                self._early.remove(child)
                self._resume(child, 0)
        elif event == _EXEC:
            self._forget(pid)
            self._is_watched[pid] = not is_resource_tracker(pid)  # What it removes from /dev/shm is really there.
        elif event == _STOP and number != signal.SIGTRAP:
            self._ptrace(_LISTEN, pid, 0, 0)
            return
        elif not event:
            passed_on = number
        self._resume(pid, passed_on)

    def _resume(self, pid: int, number: int) -> None:
        self._ptrace(_SYSCALL if self._is_watched[pid] or pid in self._open_calls else _CONTINUE, pid, 0, number)

    def _forget(self, pid: int) -> None:
        self._open_calls.pop(pid, None)
        self._view.forget(pid)

    def _handle_call(self, pid: int) -> None:
        if call := self._open_calls.pop(pid, None):  # Programs rely on a call to leave its registers alone.
            self._set_registers(pid, {position: call.arguments[position] for position in call.changed}, call.result)
            return
        if self._ptrace(_GET_SYSCALL, pid, _SYSCALL_INFO.size, self._address) <= 0:
            return
        stage, arch, _, stack, number, *arguments = _SYSCALL_INFO.unpack_from(self._buffer)
        if stage != _ENTRY or arch != AUDIT_ARCH or number not in SYSCALL_NAMES:
            return
        call = _Call(pid, SYSCALL_NAMES[number], arguments, stack)
        try:
            self._is_watched[pid] = self._view.translate(call)
        except OSError as problem:
            call.finish(-(problem.errno or errno.EIO))
        except (ValueError, OverflowError, struct.error):
            call.finish(-errno.EFAULT)
        if call.changed:
            self._open_calls[pid] = call
            self._set_registers(pid, call.changed, None)
            if not self._is_proven and call.result is None:
                # Now that the command will rely on us, it must not go on undiverted should we die.
                self._is_proven = not self._ptrace(_SET_OPTIONS, pid, 0, _OPTIONS | _EXIT_KILL)

    def _set_registers(self, pid: int, arguments: dict[int, int], result: int | None) -> None:
        positions, result_position = _REGISTERS[PROCESSOR]
        self._vector[1] = len(self._buffer)
        if self._ptrace(_GET_REGISTERS, pid, 1, self._vector_address):
            return
        for position, value in arguments.items():
            # On AArch64 the result takes the first argument's register.
            if pid in self._open_calls or positions[position] != result_position:
                struct.pack_into("=Q", self._buffer, 8 * positions[position], value)
        if result is not None:
            struct.pack_into("=q", self._buffer, 8 * result_position, result)
        self._ptrace(_SET_REGISTERS, pid, 1, self._vector_address)


class _View:
    """Changes a call so that it acts on the layer."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._redirector = layer, Redirector(layer)
        self._listings: dict[tuple[int, int], list[bytes] | None] = {}
        """By process and descriptor: a folder's entries that are yet to be read, or None if the kernel lists it."""
        self._scripts: dict[int, str] = {}
        """By process: the diverted script that a Python has yet to open, which it does past `redirect`."""

    def forget(self, pid: int) -> None:
        self._scripts.pop(pid, None)
        self._listings = {key: entries for key, entries in self._listings.items() if key[0] != pid}

    def translate(self, call: _Call) -> bool:
        """Returns whether the process is still to be watched."""
        name = call.name
        if script := self._scripts.get(call.pid):
            if is_script := name == "openat" and call.text(1) == script:
                self._open(call)
                del self._scripts[call.pid]
            return not is_script
        if name in ("access", "faccessat") and (text := call.text(_PATHS[name].position)).startswith("/windtunnel-"):
            return self._hear(call, text)
        if argument := _PATHS.get(name):
            self._divert(call, argument)
        elif name in ("open", "openat", "openat2", "creat"):
            self._open(call)
        elif name in ("unlink", "unlinkat", "rmdir"):
            self._remove(call)
        elif name.startswith(("rename", "link")):
            self._move_or_link(call)
        elif name == "getcwd":
            self._tell_folder(call)
        elif name == "getdents64":
            self._list(call)
        elif name in ("close", "lseek") and self._listings:
            self._listings.pop((_process_of(call.pid), call.number(0)), None)
        return True

    def _hear(self, call: _Call, text: str) -> bool:
        if text == _PROBE:
            call.replace_text(_PATHS[call.name].position, "/")
        if not text.startswith(RELEASE):
            return True
        script = os.path.join(self._layer.path_of(_folder(call.pid, _AT_CWD)), text.removeprefix(RELEASE))
        place = self._redirector.divert(script, "read")
        if stat.S_ISREG(mode_of(place)) and not _is_same(script, place, follows=True):
            self._scripts[call.pid] = script
        return call.pid in self._scripts

    def _name(self, call: _Call, position: int) -> tuple[str, str]:
        """The absolute name as the program sees it, and as the kernel would take it. Empty for none."""
        text = call.text(position)
        if not text or text.startswith("/"):
            return text, text
        has_descriptor = position > 0 and call.name not in ("symlink", "rename", "link")
        try:
            folder = _folder(call.pid, call.number(position - 1) if has_descriptor else _AT_CWD)
        except FileNotFoundError:
            raise error(errno.EBADF, text) from None
        return os.path.join(self._layer.path_of(folder), text), os.path.join(folder, text)

    def _divert(self, call: _Call, argument: _PathArgument, *, is_new: bool = False) -> None:
        if argument.use == "read" and not self._layer.is_used():
            return
        name, literal = self._name(call, argument.position)
        if not name:
            return
        if is_new or (argument.use == "replace" and not argument.follows and call.name in _PATHS):
            self._redirector.refuse_existing(name)
        follows = argument.follows and not (argument.flags and call.arguments[argument.flags] & _AT_NO_FOLLOW)
        place = self._redirector.divert(name, argument.use, follow=follows or name.endswith("/"))
        # A script's $0 must stay the link that it was started by.
        if place != literal and not (argument.use == "read" and _is_same(literal, place, follows=follows)):
            call.replace_text(argument.position, os.path.join(place, "") if name.endswith("/") else place)

    def _open(self, call: _Call) -> None:
        position = int(call.name.startswith("openat"))
        flags = call.arguments[position + 1]
        if call.name == "creat":
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        elif call.name == "openat2":
            raise error(errno.ENOSYS, "")  # Its rules on resolving cannot hold for a changed path. Callers fall back.
        use: Use = "replace" if flags & os.O_TRUNC else "change" if flags & (os.O_ACCMODE | os.O_CREAT) else "read"
        is_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        self._divert(call, _PathArgument(position, use, not flags & os.O_NOFOLLOW), is_new=is_new)

    def _remove(self, call: _Call) -> None:
        is_at = call.name == "unlinkat"
        name = self._name(call, int(is_at))[0]
        if call.name == "rmdir" or (is_at and call.arguments[2] & _AT_REMOVE_FOLDER):
            self._redirector.rmdir(posix.rmdir, name)
        else:
            self._redirector.unlink(posix.unlink, name)
        call.finish(0)

    def _move_or_link(self, call: _Call) -> None:
        positions = (0, 1) if call.name in ("rename", "link") else (1, 3)
        source, target = (self._name(call, position)[0] for position in positions)
        if call.name.startswith("link"):
            if not source or source.startswith("/proc/"):  # It names a file that is already open.
                self._divert(call, _PathArgument(positions[1], "replace", False), is_new=True)
                return
            self._redirector.link(posix.link, source, target)
        else:
            if flags := call.number(4) if call.name == "renameat2" else 0:
                if flags != _RENAME_NO_REPLACE:
                    raise error(errno.EINVAL, source)
                self._redirector.refuse_existing(target)
            self._redirector.rename(posix.rename, source, target)
        call.finish(0)

    def _tell_folder(self, call: _Call) -> None:
        place = _folder(call.pid, _AT_CWD)
        if (path := self._layer.path_of(place)) != place:
            if len(data := os.fsencode(path) + b"\0") > call.arguments[1]:
                raise error(errno.ERANGE, path)
            call.write(call.arguments[0], data)
            call.finish(len(data))

    def _list(self, call: _Call) -> None:
        if not self._layer.is_used():
            return
        key = _process_of(call.pid), call.number(0)
        if key not in self._listings:
            path = self._layer.path_of(_folder(call.pid, call.number(0)))
            if not self._layer.is_merged(path):
                self._listings[key] = None
                return
            places = {".": self._layer.place(path), "..": self._layer.place(os.path.dirname(path))}
            places |= self._layer.names_in(path)
            self._listings[key] = [_entry(*pair, number) for number, pair in enumerate(places.items(), 1)][::-1]
        if (entries := self._listings[key]) is None:
            return
        data = b""
        while entries and len(data) + len(entries[-1]) <= call.number(2):
            data += entries.pop()
        call.write(call.arguments[1], data)
        call.finish(len(data))


def _folder(pid: int, descriptor: int) -> str:
    return posix.readlink(f"/proc/{pid}/cwd" if descriptor == _AT_CWD else f"/proc/{pid}/fd/{descriptor}")


def _is_same(one: str, other: str, *, follows: bool) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(posix.stat(one, follow_symlinks=follows), posix.stat(other, follow_symlinks=follows))
    return False


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(b"Tgid:"))


def _entry(name: str, place: str, number: int) -> bytes:
    """A `struct linux_dirent64`."""
    status, encoded = posix.lstat(place), os.fsencode(name)
    size = (19 + len(encoded) + 8) & ~7
    return (struct.pack("=QqHB", status.st_ino, number, size, stat.S_IFMT(status.st_mode) >> 12) + encoded).ljust(
        size, b"\0"
    )
