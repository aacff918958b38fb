"""A trace's allocations, played through the allocator again."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from windtunnel.core.allocator import Block, CachingAllocator, OutOfMemory, Settings
from windtunnel.core.allocator.addresses import falling_addresses
from windtunnel.core.trace import entries as log


@dataclass
class Replay:
    allocator: CachingAllocator
    peak_position: int = 0
    """The entry at which allocated memory first reaches its peak."""
    block_bytes: dict[int, int] = field(default_factory=dict)
    """By allocation, after the allocator's rounding."""


Watcher = Callable[[CachingAllocator, log.Entry, Block | None], None]
"""Called after each entry that may have changed the allocator, with the block that it took or freed."""


def replay(entries: Sequence[log.Entry], limit_bytes: int, total_bytes: int, watch: Watcher | None = None) -> Replay:
    """As it went in the rehearsal."""
    return _play(entries, _allocator(entries, limit_bytes, total_bytes), watch, is_squeezed=False)


def least_reserved_bytes(entries: Sequence[log.Entry], total_bytes: int) -> int:
    """The reserved peak on a card that is always full, where the cache is given back before each new segment."""
    return _play(entries, _allocator(entries, 0, total_bytes), None, is_squeezed=True).allocator.peak_reserved_bytes


def _allocator(entries: Sequence[log.Entry], limit_bytes: int, total_bytes: int) -> CachingAllocator:
    by_address = next((each.value for each in entries if type(each) is log.Fact and each.name == "ties_by_address"), 0)
    place = falling_addresses() if by_address else None
    return CachingAllocator(Settings(), limit_bytes, total_bytes=total_bytes, place=place)


def _play(
    entries: Sequence[log.Entry], allocator: CachingAllocator, watch: Watcher | None, *, is_squeezed: bool
) -> Replay:
    result, peak = Replay(allocator), 0
    blocks: dict[int, Block] = {}
    for position, entry in enumerate(entries):
        if type(entry) is log.Launch:
            continue
        block = None
        if type(entry) is log.Alloc:
            if is_squeezed and (entry.outcome == "refused" or entry.use == "optional-scratch"):
                continue
            with contextlib.suppress(OutOfMemory):  # A refused request still empties the cache.
                overflow = is_squeezed or entry.outcome == "overflowed"
                block = blocks[entry.id] = allocator.allocate(entry.size_bytes, entry.context.stream, overflow=overflow)
                result.block_bytes[entry.id] = block.size
            if allocator.peak_allocated_bytes > peak:
                peak, result.peak_position = allocator.peak_allocated_bytes, position
        elif type(entry) is log.Free and entry.id in blocks:
            allocator.free(block := blocks.pop(entry.id))
        else:
            _control(allocator, entry, blocks)
        if watch:
            watch(allocator, entry, block)
    return result


def _control(allocator: CachingAllocator, entry: log.Entry, blocks: dict[int, Block]) -> None:
    match entry:
        case log.Sync() | log.StepEnds():
            allocator.synchronize()
        case log.RecordStream(number, stream) if number in blocks:
            allocator.record_stream(blocks[number], stream)
        case log.Outside(size_bytes):
            allocator.limit_bytes = max((allocator.limit_bytes or 0) - size_bytes, 0)
        case log.EmptyCache():
            allocator.empty_cache()
        case log.AllocatorSettings(text):
            allocator.settings = Settings.parse(text, allocator.settings)
        case log.MemoryFraction(fraction):
            allocator.settings = replace(allocator.settings, per_process_memory_fraction=fraction)
