"""The clock and the operating system's entropy, where the script asks for them itself."""

import itertools
import os
import time
from functools import partial
from types import ModuleType
from typing import Any

from ....imports import when_imported
from ....patches import Function, StandIn, wrap, wrap_native
from ..callers import direct_place
from ..probe import Probe

_TICK_SECONDS = 0.01


def watch(probe: Probe) -> None:
    clock = _Clock(probe)
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        wrap(time, name, clock.seconds)
        wrap(time, f"{name}_ns", clock.nanoseconds)
    for name in ("localtime", "gmtime", "ctime"):
        wrap(time, name, clock.calendar)
    wrap(time, "strftime", clock.formatted)
    when_imported("datetime", clock.patch_datetime)
    for name in ("urandom", "getrandom"):
        wrap(os, name, partial(_entropy, probe), required=name == "urandom")
    wrap(os, "getpid", partial(_process_id, probe))
    when_imported("random", partial(_patch_system_random, probe))


class _Clock:
    """Pinned, it starts at the same moment in every run and moves on a little at each reading."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._readings = itertools.count()

    def _reading(self) -> float | None:
        place = direct_place()
        if place is None or (treatment := self._probe.meet("clock", place)) == "free":
            return None
        reading = next(self._readings)
        # A spared line is off by some seconds, and by a varying fraction so that durations differ too.
        error = 61.3 + reading * 0.37 % 1 if treatment == "spared" else 0
        return float(self._probe.settings["epoch_seconds"] + reading * _TICK_SECONDS + error)

    def seconds(self, original: Function) -> Any:
        return self._reading() or original()

    def nanoseconds(self, original: Function) -> Any:
        return int((self._reading() or 0) * 1e9) or original()

    def calendar(self, original: Function, seconds: float | None = None) -> Any:
        return original(self._reading() if seconds is None else seconds)

    def formatted(self, original: Function, form: str, *moment: Any) -> Any:
        return original(form, *(moment or [time.localtime()]))

    def patch_datetime(self, module: ModuleType) -> None:
        def now(original: Function, kind: Any, tz: Any = None) -> Any:
            reading = self._reading()
            return original(kind, tz) if reading is None else kind.fromtimestamp(reading, tz)

        def utcnow(original: Function, kind: Any) -> Any:
            reading = self._reading()
            return original(kind) if reading is None else kind.utcfromtimestamp(reading)

        wrap_native(module.datetime, "now", now)
        wrap_native(module.datetime, "utcnow", utcnow)


def _entropy(probe: Probe, original: Function, size: int, *args: Any, **options: Any) -> Any:
    place = direct_place()
    if place and probe.meet("entropy", place) == "pinned":
        return probe.fixed_bytes(place, size)
    return original(size, *args, **options)


def _process_id(probe: Probe, original: Function) -> Any:
    place = direct_place()
    if place and probe.meet("process-id", place) == "pinned":
        # Above any real one, so that a signal sent to it reaches nobody.
        return (1 << 23) + int.from_bytes(str(probe.name).encode(), "little") % 99991
    return original()


def _patch_system_random(probe: Probe, random: ModuleType) -> None:
    if not isinstance(random._urandom, StandIn):  # It was imported before us.
        wrap(random, "_urandom", partial(_entropy, probe))
