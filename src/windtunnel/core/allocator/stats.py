"""The allocator's counters, under the names of `torch.cuda.memory_stats()`."""

from typing import Any


class Total:
    """A quantity with its peak, and the sums of all that was added and taken away."""

    __slots__ = ("added", "current", "peak", "start")

    def __init__(self) -> None:
        self.current = self.peak = self.added = self.start = 0

    def add(self, amount: int) -> None:
        self.added += amount
        self.current += amount
        self.peak = max(self.peak, self.current)

    def as_dict(self) -> dict[str, int]:
        freed = self.start + self.added - self.current
        return {"current": self.current, "peak": self.peak, "allocated": self.added, "freed": freed}


class Share(Total):
    """One pool's part of a total. Both are written out in each method, since these run for every tensor."""

    __slots__ = ("total",)

    def __init__(self, total: Total) -> None:
        super().__init__()
        self.total = total

    def add(self, amount: int) -> None:
        self.added += amount
        self.current = current = self.current + amount
        if current > self.peak:
            self.peak = current
        total = self.total
        total.added += amount
        total.current = current = total.current + amount
        if current > total.peak:
            total.peak = current

    def take(self, amount: int) -> None:
        self.current -= amount
        self.total.current -= amount


class PoolStats:
    """The shares of the small or of the large pool."""

    def __init__(self, totals: dict[str, Total]) -> None:
        def share(name: str) -> Share:
            return Share(totals.setdefault(name, Total()))

        self.allocation = share("allocation")
        self.segment = share("segment")
        self.active = share("active")
        self.inactive_split = share("inactive_split")
        self.allocated_bytes = share("allocated_bytes")
        self.reserved_bytes = share("reserved_bytes")
        self.active_bytes = share("active_bytes")
        self.inactive_split_bytes = share("inactive_split_bytes")
        self.requested_bytes = share("requested_bytes")
        self.searches = 0
        """The clock that ages cached blocks for garbage collection."""


class Stats:
    def __init__(self) -> None:
        self.totals: dict[str, Total] = {}
        self.small = PoolStats(self.totals)
        self.large = PoolStats(self.totals)
        self.oversize_allocations = Total()
        self.oversize_segments = Total()
        self.events = dict.fromkeys(
            ("alloc_retries", "ooms", "sync_all_streams", "device_alloc", "device_free", "oom_rejections"), 0
        )

    def reset_peaks(self) -> None:
        for counter in self._counters():
            counter.peak = counter.current

    def reset_accumulated(self) -> None:
        self.events = dict.fromkeys(self.events, 0)
        for counter in self._counters():
            counter.start, counter.added = counter.current, 0

    def as_dict(self) -> dict[str, Any]:
        by_pool = {
            name: {
                "all": total.as_dict(),
                "small_pool": getattr(self.small, name).as_dict(),
                "large_pool": getattr(self.large, name).as_dict(),
            }
            for name, total in self.totals.items()
        }
        return {
            **{f"num_{name}": count for name, count in self.events.items()},
            **by_pool,
            "reserved_bytes_by_private_pools": {},
            "oversize_allocations": self.oversize_allocations.as_dict(),
            "oversize_segments": self.oversize_segments.as_dict(),
        }

    def _counters(self) -> list[Total]:
        shares = [getattr(pool, name) for pool in (self.small, self.large) for name in self.totals]
        return [*self.totals.values(), *shares, self.oversize_allocations, self.oversize_segments]
