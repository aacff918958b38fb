"""Reads a `HOST[:PORT]` as a user types it."""

import ipaddress
import os
import re
from typing import NamedTuple

from windtunnel.core.errors import InputError

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_MAX_NAME_LENGTH = 253
_MAX_PORT = 65_535


class Endpoint(NamedTuple):
    host: str
    """A name in lower-case ASCII, or an address in its shortest form and without brackets. Or a Unix socket's path."""
    port: int | None
    """None stands for every port."""

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(text: str) -> Endpoint:
    """A name or an address, with or without a port: `api.wandb.ai`, `localhost:5000`, `::1` or `[::1]:5000`."""
    typed = text.strip()
    if typed.startswith(("/", "@")):  # A Unix socket, by its path or its abstract name.
        return Endpoint(os.path.realpath(typed) if typed.startswith("/") else typed, None)
    if url := re.match(r"[\w+.-]+://(?:[^/@]*@)?([^/?#]+)", typed):
        # Only the host is repeated, since a URL may hold a password.
        raise InputError(f"Give the host alone, not a URL: {url[1]}.")
    if address := _address(typed):
        return Endpoint(address, None)
    parts = re.fullmatch(r"(?:\[(?P<address>[^]]*)]|(?P<name>[^:]*))(?::(?P<port>[^:]*))?", typed)
    host = parts and (_name(parts["name"]) if parts["address"] is None else _address(parts["address"]))
    if not parts or not host:
        raise InputError(f"{typed[:60]!r} is not one host. Give a name or an address, such as localhost:5000.")
    port = parts["port"]
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) <= _MAX_PORT):
        raise InputError(f"The port of {host} must be a number from 1 to {_MAX_PORT}, not {port[:20]!r}.")
    return Endpoint(host, None if port is None else int(port))


def _address(text: str) -> str | None:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return None


def _name(text: str) -> str | None:
    try:
        name = text.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    # No name ends in a number, so that is a mistyped address, or a port without its host.
    if name.rpartition(".")[2].isdigit():
        return _address(name)
    return name if len(name) <= _MAX_NAME_LENGTH and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name) else None
