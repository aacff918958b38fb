"""The socket on which the job's processes reach the parent. `child/sandbox/parent.py` is its client."""

import contextlib
import errno
import json
import os
import socket
from typing import Any

from windtunnel.runtime.sandbox.broker import Broker, internet_address
from windtunnel.runtime.sandbox.certificates import Certificates
from windtunnel.runtime.sandbox.notifications import Notifications, can_read_memory
from windtunnel.runtime.sandbox.rules import Address, Rules, parse_authority

_MAX_QUESTION_BYTES = 1 << 16
_FINISH_SECONDS = 2


class Service:
    def __init__(self, path: str, rules: Rules, certificates: Certificates, own_folders: list[str]) -> None:
        self._path, self._rules, self._certificates = path, rules, certificates
        self._broker = Broker(rules, certificates, own_folders)
        self._is_closed = False
        self.shared_memory: int | None = None
        """A descriptor of the folder that takes the job's writes to /dev/shm, which only the job has mounted."""
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        self._broker.start(self._accept)

    def finish(self) -> None:
        """Once the job has ended."""
        if not self._is_closed:
            self._is_closed = True
            # On macOS, neither closing a listener nor shutting it down wakes `accept`.
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
                waker.connect(self._path)
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._broker.finish(_FINISH_SECONDS)

    def close(self) -> None:
        self.finish()
        self._listener.close()
        if self.shared_memory is not None:
            os.close(self.shared_memory)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while not self._is_closed:
                self._broker.start(self._serve, self._listener.accept()[0])

    def _serve(self, line: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), line:
            message, descriptors, _, _ = socket.recv_fds(line, _MAX_QUESTION_BYTES, 1)
            while not message.endswith(b"\n") and (more := line.recv(_MAX_QUESTION_BYTES)):
                message += more
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            try:
                answer, error = self._answer(json.loads(message), descriptors), 0
            except OSError as problem:
                answer, error = None, problem.errno or errno.EACCES
            if isinstance(answer, socket.socket):
                with answer:
                    socket.send_fds(line, [json.dumps([None, 0]).encode()], [answer.fileno()])
            else:
                line.sendall(json.dumps([answer, error]).encode())

    def _answer(self, asked: dict[str, Any], descriptors: list[int]) -> object:
        match asked["question"]:
            case "adopt":
                self._broker.adopt(asked["supervisor"], asked["pid"])
            case "can-read-memory":
                return can_read_memory(asked["pid"])
            case "answer-calls":
                self._broker.start(Notifications(descriptors[0], self._broker, self._rules).serve)
            case "keep-shared-memory":
                self.shared_memory = descriptors[0]
            case "note-name":
                self._rules.note_name(asked["name"], [internet_address(each, 0).host for each in asked["addresses"]])
            case "stand-in":
                return self._rules.stand_in_for(Address(asked["name"].lower(), asked["port"]))
            case "is-allowed":
                return bool((address := parse_authority(asked["url"])) and self._rules.is_allowed(address))
            case "trust":
                self._certificates.trust(asked["file"], asked["unverified_host"])
            case "connect":
                return self._broker.connect(asked["pid"], asked["family"], asked["kind"], _address(*asked["address"]))
            case "may-send":
                return self._broker.may_send(asked["pid"], _address(*asked["address"]))
            case "may-signal":
                return self._broker.may_signal(asked["target"], asked["number"])
        return None


def _address(host: str, port: int | None) -> Address:
    return Address(host) if port is None else internet_address(host, port)
