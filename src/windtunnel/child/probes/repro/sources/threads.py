"""Threads and pools that the script starts itself, whose results may come in any order."""

import itertools
import posix
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from ....imports import when_imported
from ....patches import Function, wrap
from ..callers import direct_place
from ..probe import Probe

_DELAYED_TASKS = 64
_DELAY_SECONDS = 0.03
_LONGEST_JITTER_SECONDS = 0.01
_HEAD_START_SECONDS = 1
_POOL_MAKERS = ("/multiprocessing/context.py", "/multiprocessing/pool.py", "/multiprocessing/dummy/__init__.py")


def watch(probe: Probe) -> None:
    threads = _Threads(probe)
    wrap(threading.Thread, "start", threads.start)
    when_imported("concurrent.futures", lambda module: wrap(module, "as_completed", threads.as_completed))
    when_imported("concurrent.futures.thread", threads.patch_thread_pool)
    when_imported("concurrent.futures.process", partial(threads.patch_size, "ProcessPoolExecutor", "max_workers"))
    when_imported("multiprocessing.pool", threads.patch_pool)


class _Threads:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._tasks = itertools.count()

    def _is_pinned(self, what: str) -> bool:
        place = direct_place()
        return place is not None and self._probe.meet(what, place) == "pinned"

    def _delayed(self, task: Function) -> Function:
        """Every other task starts late, as on a busy machine, and in the next run the rest do. So a race shows."""
        if not self._probe.settings["fingerprints"] or (number := next(self._tasks)) >= _DELAYED_TASKS:
            return task
        delay = (number + self._probe.variant) % 2 * _DELAY_SECONDS

        def run(*args: Any, **options: Any) -> Any:
            time.sleep(delay + posix.urandom(1)[0] / 255 * _LONGEST_JITTER_SECONDS)
            return task(*args, **options)

        return run

    def start(self, original: Function, thread: Any) -> None:
        pinned = self._is_pinned("thread")
        if not pinned and direct_place():
            thread.run = self._delayed(thread.run)
        original(thread)
        if pinned:  # It runs alone until it ends, or until it has had time to fill its queue and block.
            thread.join(_HEAD_START_SECONDS)

    def as_completed(self, original: Function, fs: Iterable[Any], timeout: float | None = None) -> Any:
        if self._is_pinned("as-completed"):
            return (done for future in list(fs) for done in original([future], timeout))
        return original(fs, timeout)

    def patch_size(self, pool: str, size: str, module: ModuleType) -> None:
        def make(original: Function, instance: Any, *args: Any, **options: Any) -> None:
            place = direct_place(_POOL_MAKERS)
            instance._windtunnel_is_users = place is not None
            if place and self._probe.meet("pool", place) == "pinned":
                args, options = ((1, *args[1:]), options) if args else ((), {**options, size: 1})
            original(instance, *args, **options)

        wrap(module, f"{pool}.__init__", make)

    def patch_thread_pool(self, module: ModuleType) -> None:
        def submit(original: Function, pool: Any, task: Function, /, *args: Any, **options: Any) -> Any:
            is_users = getattr(pool, "_windtunnel_is_users", False)
            return original(pool, self._delayed(task) if is_users else task, *args, **options)

        self.patch_size("ThreadPoolExecutor", "max_workers", module)
        wrap(module, "ThreadPoolExecutor.submit", submit)

    def patch_pool(self, module: ModuleType) -> None:
        def imap_unordered(original: Function, pool: Any, *args: Any, **options: Any) -> Any:
            if self._is_pinned("imap-unordered"):
                return pool.imap(*args, **options)
            results = original(pool, *args, **options)
            may_race = direct_place() and pool._processes > 1 and len(args) < 3 and not options.get("chunksize")
            return _first_two_swapped(results) if may_race and self._probe.variant % 2 else results

        self.patch_size("Pool", "processes", module)
        wrap(module, "Pool.imap_unordered", imap_unordered)


def _first_two_swapped(results: Iterator[Any]) -> Iterator[Any]:
    """As if the second task had finished first. We cannot delay a task in another process."""
    yield from list(itertools.islice(results, 2))[::-1]
    yield from results
