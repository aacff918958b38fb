"""Answers the system calls that the job's seccomp filter stops, from any of its processes. See seccomp_unotify(2).

The constants are from the kernel's include/uapi/linux/seccomp.h.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
import select
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from windtunnel.core.results.guard import HeldBack
from windtunnel.core.syscalls import SYSCALL_NAMES
from windtunnel.runtime.sandbox.broker import Broker, internet_address
from windtunnel.runtime.sandbox.rules import Address, Rules

_log = logging.getLogger(__name__)
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_CONTINUE = _SET_DESCRIPTOR = 1
_MESSAGE = struct.Struct("=QI4xQQ")
"""The start of `struct msghdr`: the address and the buffers."""
_MESSAGE_BYTES, _BATCH_ENTRY_BYTES = 56, 64
_MAX_ADDRESS_BYTES = 128
_MSG_FASTOPEN = 0x20000000
_KERNEL_FAMILIES = (0, 16, 38)
"""AF_UNSPEC, AF_NETLINK and AF_ALG, which lead to no other program."""


class _Call(NamedTuple):
    id: int
    pid: int
    name: str
    arguments: tuple[int, ...]


def can_read_memory(pid: int) -> bool:
    """Yama or a container's rules may forbid it, and then the addresses in a call cannot be seen."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "r+b"):
        return True
    return False


class Notifications:
    def __init__(self, listener: int, broker: Broker, rules: Rules) -> None:
        self._listener, self._broker, self._rules = listener, broker, rules

    def serve(self) -> None:
        """Until no process of the job is left."""
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        try:
            while poll.poll()[0][1] & select.POLLIN:
                with contextlib.suppress(FileNotFoundError, InterruptedError):  # The caller was killed meanwhile.
                    received = bytearray(_NOTIFICATION.size)
                    fcntl.ioctl(self._listener, _RECEIVE, received)
                    id_, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
                    self._answer(_Call(id_, pid, SYSCALL_NAMES[number], tuple(arguments)))
        finally:
            os.close(self._listener)  # From then on the calls fail.

    def _answer(self, call: _Call) -> None:
        result, error = None, 0
        try:
            result = self._decide(call)
        except OSError as problem:
            result, error = 0, problem.errno or errno.EACCES
        except Exception:
            _log.debug("Refused %s, which could not be judged", call, exc_info=True)
            result, error = 0, errno.EACCES
        reply = struct.pack("=QqiI", call.id, result or 0, -error, _CONTINUE if result is None else 0)
        fcntl.ioctl(self._listener, _SEND, reply)

    def _decide(self, call: _Call) -> int | None:
        """What the call is to return, or None to let it go ahead."""
        first, second, third, *_ = call.arguments
        if call.name == "connect":
            return self._connect(call)
        if call.name == "reboot":
            self._rules.hold(HeldBack(kind="program", action="reboot", target="the kernel"))
            return 0
        if call.name == "pidfd_send_signal":
            target = int(_descriptor_field(call.pid, first, "Pid"))
            return None if target < 0 or self._broker.may_signal(target, second) else 0
        if call.name in ("kill", "rt_sigqueueinfo"):
            return None if self._broker.may_signal(_signed(first), _signed(second)) else 0
        if call.name == "sendto":
            return None if self._may_send(call, *call.arguments[3:6]) else third
        is_batch = call.name == "sendmmsg"
        flags = call.arguments[3] if is_batch else third
        # Of a batch, all go or none does.
        places = [second + index * _BATCH_ENTRY_BYTES for index in range(min(third, 1024) if is_batch else 1)]
        messages = [_MESSAGE.unpack(_read(call.pid, place, _MESSAGE.size)) for place in places]
        if all([self._may_send(call, flags, address, length) for address, length, _, _ in messages]):  # noqa: C419
            return None
        sizes = [sum(struct.unpack(f"={2 * n}Q", _read(call.pid, at, 16 * n))[1::2]) for _, _, at, n in messages]
        if not is_batch:
            return sizes[0]
        with open(f"/proc/{call.pid}/mem", "r+b", buffering=0) as memory:
            for place, size in zip(places, sizes, strict=True):
                os.pwrite(memory.fileno(), struct.pack("=I", size), place + _MESSAGE_BYTES)
        return len(sizes)

    def _connect(self, call: _Call) -> int | None:
        descriptor = _signed(call.arguments[0])
        if (address := _read_address(call.pid, *call.arguments[1:3])) is None:
            return None
        replacement = self._broker.connect(call.pid, *_kind_of(call.pid, descriptor), address)
        if replacement is None:
            return None
        with replacement:
            flags = int(_descriptor_field(call.pid, descriptor, "flags"), 8)
            os.set_blocking(replacement.fileno(), not flags & os.O_NONBLOCK)
            order = (call.id, _SET_DESCRIPTOR, replacement.fileno(), descriptor, flags & os.O_CLOEXEC)
            fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, struct.pack("=QIIII", *order))
        return 0

    def _may_send(self, call: _Call, flags: int, place: int, length: int) -> bool:
        if not place or (address := _read_address(call.pid, place, length)) is None:
            return True  # It goes to the socket's peer, which was judged when it connected.
        if flags & _MSG_FASTOPEN:
            raise OSError(errno.EOPNOTSUPP, "clients then connect in the usual way")
        is_stream = _kind_of(call.pid, _signed(call.arguments[0]))[1] == socket.SOCK_STREAM
        return is_stream or self._broker.may_send(call.pid, address)


def _signed(word: int) -> int:
    return (word + (1 << 31)) % (1 << 32) - (1 << 31)


def _read(pid: int, place: int, count: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), count, place)


def _descriptor_field(pid: int, descriptor: int, name: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        if found := re.search(rf"^{name}:\s*(\S+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text(), re.MULTILINE):
            return found[1]
    raise OSError(errno.EBADF, "no such descriptor")


def _read_address(pid: int, place: int, length: int) -> Address | None:
    """None for one that leads to no other program."""
    raw = _read(pid, place, min(length & 0xFFFFFFFF, _MAX_ADDRESS_BYTES))
    family = int.from_bytes(raw[:2], "little")
    if family in _KERNEL_FAMILIES:
        return None
    if family == socket.AF_UNIX:
        if raw[2:3] == b"\0":
            return Address(os.fsdecode(raw[2:].replace(b"\0", b"@")))
        path = os.path.join(os.readlink(f"/proc/{pid}/cwd"), os.fsdecode(raw[2:].partition(b"\0")[0]))
        return Address(os.path.realpath(path))
    if family not in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.EAFNOSUPPORT, "the sandbox cannot tell where this leads")
    packed = raw[4:8] if family == socket.AF_INET else raw[8:24]
    return internet_address(socket.inet_ntop(family, packed), int.from_bytes(raw[2:4], "big"))


def _kind_of(pid: int, descriptor: int) -> tuple[int, int]:
    """A socket's family and type."""
    path = f"/proc/{pid}/fd/{descriptor}"
    protocol = os.getxattr(path, "system.sockprotoname").rstrip(b"\0").decode()
    if protocol == "UNIX-STREAM":
        return socket.AF_UNIX, socket.SOCK_STREAM
    if protocol == "UNIX":  # Any other type, and before Linux 5.15 a stream too.
        inode = str(os.stat(path).st_ino)
        rows = (line.split() for line in Path("/proc/net/unix").read_text(errors="replace").splitlines())
        return socket.AF_UNIX, next((int(row[4], 16) for row in rows if row[6:7] == [inode]), socket.SOCK_STREAM)
    family = socket.AF_INET6 if protocol.endswith("v6") else socket.AF_INET
    return family, socket.SOCK_STREAM if "TCP" in protocol else socket.SOCK_DGRAM
