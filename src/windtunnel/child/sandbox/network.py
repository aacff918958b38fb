"""Python's part in holding back traffic and signals. Where there is no seccomp filter, it asks the parent itself."""

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import os
from functools import partial
from types import ModuleType
from typing import Any

from ..imports import when_imported
from ..patches import Function, wrap
from .parent import Parent

_INTERNET = (_socket.AF_INET, _socket.AF_INET6)


def hold_back_traffic(parent: Parent, authority: str, *, is_filtered: bool) -> None:
    """`authority` is the certificate that the gateway signs with."""
    when_imported("socket", partial(_tell_names, parent))
    when_imported("ssl", partial(_trust_gateway, parent, authority))
    if is_filtered:
        when_imported("socket", _shield_connect)
        for name in ("kill", "killpg"):
            wrap(os, name, _retry)
    else:
        when_imported("socket", partial(_ask_about_sockets, parent))
        wrap(os, "kill", partial(_signal_if_own, parent, 1))
        wrap(os, "killpg", partial(_signal_if_own, parent, -1))


def _tell_names(parent: Parent, socket: ModuleType) -> None:
    told = set()

    def look_up(original: Function, host: Any, *args: Any, **options: Any) -> Any:
        found = original(host, *args, **options)
        addresses = (found,) if isinstance(found, str) else tuple(sorted({str(entry[4][0]) for entry in found}))
        if host and (name := os.fsdecode(host)) not in addresses and (name, addresses) not in told:
            told.add((name, addresses))
            parent.ask("note-name", name=name, addresses=addresses)
        return found

    def look_up_or_stand_in(original: Function, host: Any, port: Any, *args: Any, **options: Any) -> Any:
        """A tracker on the cluster's own network has no address on a laptop, and a call to it is to seem to succeed."""
        try:
            return look_up(original, host, port, *args, **options)
        except _socket.gaierror:
            if not (host and port and isinstance(port, int)):
                raise
            if not (stand_in := parent.ask("stand-in", name=os.fsdecode(host), port=port)[0]):
                raise
        return original(stand_in, port, *args, **options)

    wrap(socket, "getaddrinfo", look_up_or_stand_in)
    wrap(socket, "gethostbyname", look_up)


def _trust_gateway(parent: Parent, authority: str, ssl: ModuleType) -> None:
    """The script checks the gateway, and the gateway checks the real host as the script would have."""
    load = ssl.SSLContext.load_verify_locations

    def load_locations(
        original: Function, context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        original(context, cafile, capath, cadata)
        for path in filter(None, (cafile, capath)):
            parent.ask("trust", file=os.path.abspath(os.fsdecode(path)), unverified_host=None)

    def secure(original: Function, context: Any, *args: Any, **options: Any) -> Any:
        host = options.get("server_hostname")
        if context.verify_mode == ssl.CERT_NONE:
            if host:
                parent.ask("trust", file=None, unverified_host=os.fsdecode(host))
        elif context.protocol != ssl.PROTOCOL_TLS_SERVER:
            load(context, cadata=authority)
        return original(context, *args, **options)

    wrap(ssl.SSLContext, "load_verify_locations", load_locations)
    wrap(ssl.SSLContext, "wrap_socket", secure)
    wrap(ssl.SSLContext, "wrap_bio", secure)


def _shield_connect(socket: ModuleType) -> None:
    """A signal ends a call that waits for the parent. Python would take it that the connection goes on regardless."""
    signals = _signal.valid_signals()

    def connect(original: Function, *args: Any) -> Any:
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, signals)
        try:
            return original(*args)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    wrap(socket.socket, "connect", connect)
    wrap(socket.socket, "connect_ex", connect)


def _retry(original: Function, *args: Any) -> None:
    while True:
        with contextlib.suppress(InterruptedError):
            original(*args)
            return


def _signal_if_own(parent: Parent, sign: int, original: Function, target: int, number: int) -> None:
    if not number or target == os.getpid() or parent.ask("may-signal", target=sign * target, number=int(number))[0]:
        original(target, number)


def _ask_about_sockets(parent: Parent, socket: ModuleType) -> None:
    def is_replaced(channel: Any, address: Any) -> bool:
        if (where := _resolve(channel, address)) is None:
            return False
        _, descriptor = parent.ask("connect", family=channel.family, kind=channel.type, address=where)
        if descriptor is not None:
            os.set_blocking(descriptor, os.get_blocking(channel.fileno()))
            os.dup2(descriptor, channel.fileno(), os.get_inheritable(channel.fileno()))
            os.close(descriptor)
        return descriptor is not None

    def connect(original: Function, channel: Any, address: Any) -> None:
        if not is_replaced(channel, address):
            original(channel, address)

    def connect_ex(original: Function, channel: Any, address: Any) -> Any:
        try:
            return 0 if is_replaced(channel, address) else original(channel, address)
        except _socket.gaierror:
            raise
        except OSError as error:
            return error.errno

    def may_send(channel: Any, address: Any) -> bool:
        where = address is not None and channel.type != _socket.SOCK_STREAM and _resolve(channel, address)
        return not where or parent.ask("may-send", address=where)[0]

    def sendto(original: Function, channel: Any, data: Any, *rest: Any) -> Any:
        return original(channel, data, *rest) if not rest or may_send(channel, rest[-1]) else memoryview(data).nbytes

    def sendmsg(original: Function, channel: Any, buffers: Any, *rest: Any) -> Any:
        if len(rest) < 3 or may_send(channel, rest[2]):
            return original(channel, buffers, *rest)
        return sum(memoryview(buffer).nbytes for buffer in buffers)

    for around in (connect, connect_ex, sendto, sendmsg):
        wrap(socket.socket, around.__name__, around)


def _resolve(channel: Any, address: Any) -> tuple[str, int | None] | None:
    """As the kernel would be given it. None for another family, such as netlink."""
    if channel.family == _socket.AF_UNIX:
        path = os.fsdecode(address)
        return (path.replace("\0", "@") if path.startswith("\0") else os.path.realpath(path)), None
    if channel.family not in _INTERNET:
        return None
    host = "255.255.255.255" if address[0] == "<broadcast>" else address[0] or None
    return str(_socket.getaddrinfo(host, None, channel.family)[0][4][0]), address[1]
