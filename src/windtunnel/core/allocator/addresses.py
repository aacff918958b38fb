"""Made-up addresses for new segments. Their order decides between free blocks of one size."""

from collections.abc import Callable


def rising_addresses() -> Callable[[int], int]:
    """A tie goes to the older segment, which is PyTorch's own rule since 2.13."""
    end = 1 << 44

    def place(size: int) -> int:
        nonlocal end
        end += size
        return end - size

    return place


def falling_addresses() -> Callable[[int], int]:
    """A tie goes to the newer segment. Before 2.13 it went to the lower address, and on Linux those mostly fall."""
    start = 1 << 62

    def place(size: int) -> int:
        nonlocal start
        start -= size
        return start

    return place
