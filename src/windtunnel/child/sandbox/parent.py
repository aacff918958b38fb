"""How a process of the job talks to `runtime.sandbox`: by questions on its socket, and by notes in its journal."""

import _socket
import json
import os
import posix
import struct
import sys
from io import FileIO
from typing import Any

from ...core.scratch import Scratch

UNFILTERED = 0x84
"""MSG_DONTROUTE and MSG_EOR, which mean nothing on a Unix stream. The seccomp filter lets a message with both pass."""
RELEASE = "/windtunnel-diverts-itself:"
_MAX_REPLY_BYTES = 4096


def release_tracer() -> None:
    """Tell `tracer` that this Python process diverts its own writes from now on."""
    posix.access(RELEASE + "".join(sys.argv[:1]), os.F_OK)


class Parent:
    """It uses `_socket`, since `socket` is patched, by us and by gevent."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def note(self, **entry: object) -> None:
        """For the report."""
        with FileIO(self._scratch.journal, "a") as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def ask(self, question: str, **details: object) -> tuple[Any, int | None]:
        """The answer, and the descriptor that came with it. Raises the OSError that the parent names."""
        return self.ask_on(self.dial(), question, None, **details)

    def dial(self) -> _socket.socket:
        line = _socket.socket(_socket.AF_UNIX)
        line.settimeout(None)
        try:
            while True:
                line.connect(self._scratch.socket)
                try:
                    line.getpeername()
                    return line
                except OSError:  # A signal cut the call short while the filter held it, and Python took that for done.
                    continue
        except BaseException:
            line.close()
            raise

    def ask_on(
        self, line: _socket.socket, question: str, descriptor: int | None, **details: object
    ) -> tuple[Any, int | None]:
        try:
            message = json.dumps({"question": question, "pid": os.getpid(), **details}).encode() + b"\n"
            if descriptor is None:
                line.sendall(message)
            else:
                rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))
                line.sendmsg([message], [rights], UNFILTERED)
            reply, attached, _, _ = line.recvmsg(_MAX_REPLY_BYTES, _socket.CMSG_SPACE(4))
        finally:
            line.close()
        if not reply:
            raise ConnectionError("Windtunnel's sandbox did not answer")
        answer, error = json.loads(reply)
        if error:
            raise OSError(error, os.strerror(error))
        return answer, struct.unpack("i", attached[0][2][:4])[0] if attached else None
