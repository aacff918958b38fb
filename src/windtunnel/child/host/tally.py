"""Counts of host memory that a real run holds and a rehearsal need not."""

from collections import Counter
from collections.abc import Callable

from ..events import Signal


class Tally:
    def __init__(self) -> None:
        self.live_bytes = 0
        self.releasing: Signal[[]] = Signal()

    def hold(self, size_bytes: int) -> "Hold":
        """Counted for as long as the result lives, so keep it on the object that it stands for."""
        self.live_bytes += size_bytes
        return Hold(lambda: self._release(size_bytes))

    def _release(self, size_bytes: int) -> None:
        self.releasing.emit()
        self.live_bytes -= size_bytes


class PinnedPool(Tally):
    """As torch's allocator of pinned memory: it rounds each block up to a power of two, and keeps it for that size."""

    def __init__(self) -> None:
        super().__init__()
        self._live: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()

    @property
    def taken_bytes(self) -> int:
        return sum(block * count for block, count in list(self._taken.items()))

    def hold(self, size_bytes: int) -> "Hold":
        block = _block_bytes(size_bytes)
        self._live[block] += 1
        self._taken[block] = max(self._taken[block], self._live[block])
        return super().hold(size_bytes)

    def expect(self, sizes_bytes: list[int], copies: int) -> None:
        """That many copies of these will be alive at once, whether or not the rehearsal's timing shows it."""
        self._taken |= Counter(map(_block_bytes, sizes_bytes * copies))

    def _release(self, size_bytes: int) -> None:
        super()._release(size_bytes)
        self._live[_block_bytes(size_bytes)] -= 1


class Hold:
    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release

    def __del__(self) -> None:
        self._release()


def _block_bytes(size_bytes: int) -> int:
    return 1 << (size_bytes - 1).bit_length() if size_bytes else 0


def hold_hollow(size_bytes: int, *, is_pinned: bool) -> list[Hold]:
    return [each.hold(size_bytes) for each in (hollow, pinned_hollow)[: 1 + is_pinned]]


hollow, pinned, pinned_hollow = Tally(), PinnedPool(), Tally()
queued = Tally()
"""The loaders' batches in shared memory."""
