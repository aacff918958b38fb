"""Adds what the process really holds to what it would hold, and keeps the peaks."""

import contextlib
import os
import re
import resource
import sys

from ...core.trace.host import HostUse
from . import tally

_NOTHING = HostUse(0, 0, 0, 0, 0)
_LEAST_CHANGE_BYTES = 8 << 20
# Mapped files are left out: the kernel drops their pages when it needs room.
_OWN = re.compile(rb"^(?:RssAnon|VmSwap):\s+(\d+)", re.M)
_SHARED = re.compile(rb"^RssShmem:\s+(\d+)", re.M)
_PRIVATE = re.compile(rb"^Private_Dirty:\s+(\d+)", re.M)


class HostMeter:
    def __init__(self) -> None:
        self.peaks = [_NOTHING]
        """Until the first update, and from then on."""
        self.workers_bytes: dict[int, int] = {}
        """By the loader's iterator."""
        self._pid = os.getpid()
        self._held_bytes = 0
        for each in (tally.hollow, tally.pinned):
            each.releasing.subscribe(self._sample_if_changed)

    def begin_running(self) -> None:
        if len(self.peaks) == 1:
            self.sample()
            self.peaks.append(_NOTHING)
        self.sample()

    def sample(self) -> None:
        status = _read(f"/proc/{self._pid}/status")
        own = _sum(_OWN, status) or _peak_resident_bytes()
        use = HostUse(
            process_bytes=max(own - tally.pinned.live_bytes + tally.pinned_hollow.live_bytes, 0),
            weights_bytes=tally.hollow.live_bytes - tally.pinned_hollow.live_bytes,
            pinned_bytes=tally.pinned.taken_bytes,
            workers_bytes=sum(list(self.workers_bytes.values())),
            shared_bytes=max(_sum(_SHARED, status), tally.queued.live_bytes),
        )
        self._held_bytes = tally.hollow.live_bytes + tally.pinned.live_bytes
        # /dev/shm has one size for the whole job, so its own peak counts, whenever that came.
        shared_bytes = max(use.shared_bytes, self.peaks[-1].shared_bytes)
        self.peaks[-1] = max(self.peaks[-1], use, key=sum)._replace(shared_bytes=shared_bytes)

    def _sample_if_changed(self) -> None:
        """Every peak is followed by a release, or by the end."""
        if abs(tally.hollow.live_bytes + tally.pinned.live_bytes - self._held_bytes) > _LEAST_CHANGE_BYTES:
            self.sample()


def private_bytes(pid: int) -> int:
    """What a forked process does not share with its parent. Zero off Linux."""
    return _sum(_PRIVATE, _read(f"/proc/{pid}/smaps_rollup"))


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _sum(fields: re.Pattern[bytes], text: bytes) -> int:
    return 1024 * sum(map(int, fields.findall(text)))


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
