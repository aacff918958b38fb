"""Where the memory was when an allocation failed."""

from windtunnel.core.results.oom import Part, PartName
from windtunnel.diagnose.oom.failure import Failure

Shares = dict[PartName, int]


def account(failure: Failure) -> Shares:
    """The parts that the figures give, in the order of a drawing. They add up to the card, else to the pool."""
    shares = _pytorch_shares(failure) if failure.framework == "pytorch" else _pool_shares(failure)
    if shares and failure.capacity and (rest := failure.capacity - sum(shares.values())) > failure.capacity / 200:
        free = shares.pop("free", 0)
        shares |= {"unaccounted": shares.get("unaccounted", 0) + rest, "free": free}
    return {name: size for name, size in shares.items() if size > 0}


def as_parts(shares: Shares) -> list[Part]:
    return [Part(name=name, size_bytes=size) for name, size in shares.items()]


def _pytorch_shares(failure: Failure) -> Shares:
    shares: Shares = {}
    if failure.allocated is not None:
        shares |= {"tensors": failure.allocated, "idle": failure.idle or 0, "own-overhead": failure.overhead or 0}
    if failure.capacity is not None and failure.free is not None:
        used = failure.capacity - failure.free
        held = failure.reserved if failure.reserved is not None else failure.allocated
        own = _own_process(failure, used)
        if own is not None:
            shares["own-overhead"] = 0 if held is None else own - held
            shares["other-processes"] = used - max(own, held or 0)
        elif held is not None and (failure.idle is not None or "async" in failure.tags):
            shares["outside"] = used - held
    if failure.free is not None:
        shares["free"] = failure.free
    return {name: max(size, 0) for name, size in shares.items()}


def _own_process(failure: Failure, used: int) -> int | None:
    """In a container the job is listed as "Process N", or not at all: it is the smallest that can hold its tensors."""
    if failure.own is not None or not failure.processes or failure.reserved is None:
        return failure.own
    unlisted = used - sum(failure.processes)
    # Each figure is printed to three or four digits.
    return min((size for size in (*failure.processes, unlisted) if size >= 0.99 * failure.reserved), default=None)


def _pool_shares(failure: Failure) -> Shares:
    shares: Shares = {}
    if failure.allocated is not None:
        pool = failure.reserved or failure.limit or 0
        shares |= {"tensors": failure.allocated, "idle": max(pool - failure.allocated, 0)}
    if failure.capacity is not None and failure.free_at_start is not None:
        shares["outside"] = max(failure.capacity - failure.free_at_start, 0)
    elif failure.capacity is not None and failure.free is not None:
        held = failure.allocated or 0
        shares = {"tensors": held, "outside": max(failure.capacity - failure.free - held, 0) if held else 0}
        shares["free"] = failure.free
    return shares
