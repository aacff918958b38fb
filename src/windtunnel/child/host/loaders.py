"""What a DataLoader holds once it is ahead of the GPU, as it should be."""

import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from .. import events
from ..gpu.backend import native
from . import tally
from .meter import HostMeter, private_bytes

# The loop still holds its last batch while it takes the next.
_BATCHES_IN_HAND = 2
_MOST_DEPTH = 6


def install(meter: HostMeter) -> None:
    events.batch.after(partial(_weigh_batch, meter))


def _weigh_batch(meter: HostMeter, iterator: Any, batch: Any) -> None:
    storages = {each.data_ptr(): each.nbytes() for each in _storages_in(batch, _MOST_DEPTH)}
    workers = getattr(iterator, "_workers", [])
    batches = len(workers) * getattr(iterator, "_prefetch_factor", 0) + _BATCHES_IN_HAND
    if iterator._pin_memory:
        tally.pinned.expect(list(storages.values()), batches)
    if workers:
        # With pinning, a batch leaves shared memory before the loop gets it.
        _hold_queue(iterator, sum(storages.values()) * (batches - _BATCHES_IN_HAND * iterator._pin_memory))
        _weigh_workers(meter, iterator, workers)
    meter.sample()


def _hold_queue(iterator: Any, size_bytes: int) -> None:
    if size_bytes > getattr(iterator, "windtunnel_queue", (0, None))[0]:
        iterator.windtunnel_queue = size_bytes, tally.queued.hold(size_bytes)


def _weigh_workers(meter: HostMeter, iterator: Any, workers: list[Any]) -> None:
    """At ever longer intervals, since it walks their page tables."""
    key, count = id(iterator), iterator._num_yielded
    if key not in meter.workers_bytes:
        weakref.finalize(iterator, meter.workers_bytes.pop, key, None)
    elif count & (count - 1):
        return
    # One that has not yet made a batch will come to hold as much as the others.
    size_bytes = len(workers) * max(private_bytes(worker.pid) for worker in workers)
    meter.workers_bytes[key] = max(meter.workers_bytes.get(key, 0), size_bytes)


def _storages_in(value: Any, depth: int) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.is_cpu and native._has_storage(value):
            yield value.untyped_storage()
    elif depth and isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _storages_in(each, depth - 1)
    elif depth and isinstance(fields := getattr(value, "__dict__", None), dict):  # A batch class of the script's own.
        yield from _storages_in(fields, min(depth - 1, 2))
