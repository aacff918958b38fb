"""What may leave the sandbox over the network, and the list of what did not."""

import contextlib
import ipaddress
import os
import re
import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from windtunnel.core.results.guard import HeldBack, HeldKind
from windtunnel.core.units.hosts import Endpoint

WEB_PORTS = (80, 443)
_LOOKUP_SECONDS = 30
_STAND_INS = ipaddress.ip_network("240.0.0.0/8")
"""Reserved, so that they lead nowhere."""
_HUBS = (
    *("huggingface.co", "hf.co", "hf-mirror.com", "modelscope.cn", "modelscope.ai", "kaggle.com"),
    *("download.pytorch.org", "dl.fbaipublicfiles.com", "download.openmmlab.com", "openaipublic.azureedge.net"),
    *("openaipublic.blob.core.windows.net", "github.com", "githubusercontent.com", "ultralytics.com"),
)
"""Where models come from, with their subdomains. `torch.hub` and Ultralytics keep theirs on GitHub."""
_HUB_VARIABLES = ("HF_ENDPOINT", "MODELSCOPE_DOMAIN")
# Protocols in which a download starts with another method than GET.
_READS = re.compile(
    r"""POST\ \S*/git-upload-pack
    | POST\ \S*/info/lfs/objects/batch
    | POST\ \S*/api/(models|datasets|spaces)/\S+/paths-info/\S+
    | POST\ (oauth2\.googleapis\.com|login\.microsoftonline\.com/\S+)/token
    | PUT\ \S*/latest/api/token""",
    re.VERBOSE,
)


class Address(NamedTuple):
    host: str
    """A name or an IP address. For a Unix socket its path, with `@` before an abstract name."""
    port: int | None = None
    """None for a Unix socket."""

    def __str__(self) -> str:
        return str(Endpoint(*self))


class Rules:
    """Shared by the threads that serve one run."""

    def __init__(self, allowed: Sequence[Endpoint], gpu_in_use: str) -> None:
        self._allowed, self._gpu_in_use = allowed, gpu_in_use
        self._read_from = {_site(hub) for name in _HUB_VARIABLES if (hub := parse_authority(os.environ.get(name, "")))}
        self._names: dict[str, str] = {}
        self._lookups: dict[str, tuple[float, set[str]]] = {}
        self._held: Counter[HeldBack] = Counter()
        self._lock = threading.Lock()

    def is_allowed(self, address: Address) -> bool:
        """Whether the user lets everything through to it."""
        hosts = [each.host for each in self._allowed if each.port in (None, address.port)]
        if address.host in hosts or self.named(address).host in hosts:
            return True
        return address.port is not None and any(address.host in self._look_up(host) for host in hosts)

    def may_read(self, address: Address) -> bool:
        """Once results may be made up, only from a model hub or a host that the job has read from."""
        is_hub = any(f".{address.host}".endswith(f".{hub}") for hub in _HUBS)
        return is_hub or _site(address) in self._read_from or not os.path.exists(self._gpu_in_use)

    def stand_in_for(self, address: Address) -> str | None:
        """An IP address for a name that has none here, if nothing could go to it anyway."""
        if self.may_read(address) or self.is_allowed(address):
            return None
        stand_in = str(_STAND_INS[zlib.crc32(address.host.encode()) % _STAND_INS.num_addresses])
        self.note_name(address.host, [stand_in])
        return stand_in

    def note_read(self, address: Address) -> None:
        self._read_from.add(_site(address))

    def note_name(self, name: str, ip_addresses: Sequence[str]) -> None:
        """The job looked the name up. The kernel sees only addresses, and a user thinks in names."""
        self._names.update(dict.fromkeys(ip_addresses, name.lower()))

    def named(self, address: Address) -> Address:
        return Address(self._names.get(address.host, address.host), address.port)

    def hold_traffic(self, kind: HeldKind, address: Address, action: str = "", *, has_failed: bool = False) -> None:
        target = str(self.named(address))
        allow = f"--allow-network {target}"
        self.hold(HeldBack(kind=kind, action=action, target=target, has_failed=has_failed, allow=allow))

    def hold(self, held: HeldBack) -> None:
        with self._lock:
            self._held[held] += 1

    def held_back(self) -> list[HeldBack]:
        with self._lock:
            return [replace(held, count=count) for held, count in self._held.items()]

    def _look_up(self, host: str) -> set[str]:
        looked_at, found = self._lookups.get(host, (-_LOOKUP_SECONDS, set()))
        if time.monotonic() - looked_at >= _LOOKUP_SECONDS and not host.startswith(("/", "@")):
            with contextlib.suppress(OSError):
                found = found | {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
            self._lookups[host] = time.monotonic(), found
        return found


def only_reads(method: str, address: Address, path: str, *, has_body: bool) -> bool:
    if method in ("GET", "HEAD", "OPTIONS"):
        return not has_body
    return bool(_READS.fullmatch(f"{method} {address.host}{path.partition('?')[0]}"))


def parse_authority(text: str, default_port: int = 80) -> Address | None:
    """The host and port of a URL, or of a `Host` header."""
    parts = re.match(r"(?:(\w+)://)?(?:[^/@]*@)?(?:\[([^]]+)]|([^:/?#]+))(?::(\d+))?", text.lower())
    if not parts:
        return None
    return Address(parts[2] or parts[3], int(parts[4] or {"http": 80, "https": 443}.get(parts[1], default_port)))


def _site(address: Address) -> Address:
    """A site is the same by HTTP and by HTTPS. Another port is another service."""
    return Address(address.host, WEB_PORTS[0]) if address.port in WEB_PORTS else address
