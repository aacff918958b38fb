"""What the allocator holds of the card: taking memory from the driver, and giving it back."""

from collections.abc import Callable, Iterable

from . import expandable
from .blocks import FREE, Block, Pool, Segment
from .settings import SMALL_SEGMENT_BYTES, Settings, round_up
from .stats import Stats

# PyTorch takes 9/8 of the card. More than any card lets a job that does not fit carry on in the same range.
_EXPANDABLE_RANGE_BYTES = 1 << 42


class Reserve:
    def __init__(self, stats: Stats, place: Callable[[int], int]) -> None:
        self.segments: set[Segment] = set()
        self._stats = stats
        self._reserved = stats.totals["reserved_bytes"]
        self._place = place

    def grow(self, pool: Pool, size: int, settings: Settings, limit_bytes: float) -> Block | None:
        """A free block of at least `size` from new memory, outside the pool's list, or None past the limit."""
        if settings.expandable_segments:
            return self._expand(pool, size, settings, limit_bytes)
        segment_bytes = settings.segment_bytes(size)
        if self._reserved.current + segment_bytes > limit_bytes:
            return None
        return self.add_segment(pool, segment_bytes, settings)

    def add_segment(self, pool: Pool, size: int, settings: Settings) -> Block:
        segment = Segment(pool, self._place(size), size)
        self.segments.add(segment)
        self._count_taken(pool, size)
        pool.stats.segment.add(1)
        if size >= settings.max_split_bytes:
            self._stats.oversize_segments.add(1)
        return segment.first

    def release_all(self, pools: Iterable[Pool], settings: Settings) -> None:
        """Give back each segment, and each page of an expandable one, that is wholly free."""
        for pool in pools:
            for block in list(pool.releasable):
                if not block.segment.page_bytes:
                    self._release(block, settings)
                elif size := expandable.unmap(block):
                    self._count_returned(pool, size)

    def release_oversize(self, pool: Pool, size: int, settings: Settings) -> bool:
        """Give back one oversize segment that covers `size`, else the largest ones; say whether they did cover it."""
        wanted = max(size, settings.max_split_bytes)
        oversize = [block for block in _whole_segments(pool) if block.size >= settings.max_split_bytes]
        oversize.sort(key=lambda block: (block.size, block.address))
        for block in [block for block in oversize if block.size >= wanted][:1] or reversed(oversize):
            self._release(block, settings)
            wanted -= block.size
            if wanted <= 0:
                return True
        return False

    def collect_garbage(self, pools: Iterable[Pool], target_bytes: int, settings: Settings) -> None:
        """Give back the idle segments of at least average age, round by round, until the target is met."""
        if self._reserved.current <= target_bytes:
            return
        now = self._stats.large.searches
        ages = {block: now - pool.releasable[block] for pool in pools for block in _whole_segments(pool)}
        while ages and self._reserved.current > target_bytes:
            average = sum(ages.values()) / len(ages)
            for block in [block for block, age in ages.items() if age >= average]:
                del ages[block]
                self._release(block, settings)

    def _expand(self, pool: Pool, size: int, settings: Settings, limit_bytes: float) -> Block | None:
        block = expandable.find_room(pool, size) or self._add_range(pool, size, settings)
        # Pages that were mapped before the limit is met stay in the cache, as they do in PyTorch.
        while block.state != FREE or block.size < size:
            hole, wanted = (block.next, size - block.size) if block.state == FREE else (block, size)
            assert hole is not None
            step = expandable.bytes_to_map(hole, wanted)
            if self._reserved.current + step > limit_bytes:
                return None
            block = expandable.map_start(hole, step)
            self._count_taken(pool, step)
        pool.remove(block)
        return block

    def _add_range(self, pool: Pool, size: int, settings: Settings) -> Block:
        page_bytes = SMALL_SEGMENT_BYTES if pool.small else settings.large_segment_bytes
        size = round_up(max(size, _EXPANDABLE_RANGE_BYTES), page_bytes)
        segment = Segment(pool, self._place(size), size, page_bytes)
        self.segments.add(segment)
        expandable.add_hole(segment.first)
        return segment.first

    def _release(self, block: Block, settings: Settings) -> None:
        pool = block.segment.pool
        pool.remove(block)
        self.segments.remove(block.segment)
        self._count_returned(pool, block.size)
        pool.stats.segment.take(1)
        if block.size >= settings.max_split_bytes:
            self._stats.oversize_segments.current -= 1

    def _count_taken(self, pool: Pool, size: int) -> None:
        pool.stats.reserved_bytes.add(size)
        self._stats.events["device_alloc"] += 1

    def _count_returned(self, pool: Pool, size: int) -> None:
        pool.stats.reserved_bytes.take(size)
        self._stats.events["device_free"] += 1


def _whole_segments(pool: Pool) -> list[Block]:
    return [block for block in pool.releasable if not block.segment.page_bytes]
