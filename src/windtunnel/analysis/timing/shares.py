"""Where the time of a step's kernels goes."""

from collections import defaultdict
from collections.abc import Callable

from windtunnel.analysis.timing.kernels.families import Price
from windtunnel.analysis.timing.work import Work
from windtunnel.core.results.time import TimeShare
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.modules import without_indices
from windtunnel.core.trace.shared import Context

_MOST_SHARES = 20


def shares_by(name_of: Callable[[Context, Price], str], steps: list[list[Work]]) -> list[TimeShare]:
    """The largest first."""
    groups: defaultdict[str, list[float]] = defaultdict(list)
    for step in steps:
        for entry, price in step:
            if type(entry) is Launch:
                groups[name_of(entry.context, price)].append(price.seconds)
    shares = [
        TimeShare(name=name, seconds=sum(seconds) / len(steps), calls=len(seconds) / len(steps))
        for name, seconds in groups.items()
    ]
    return sorted(shares, key=lambda share: -share.seconds)[:_MOST_SHARES]


def family(context: Context, price: Price) -> str:
    return "optimizer" if context.phase == "optimizer" and not price.useful_flops else price.family


def module(context: Context, price: Price) -> str:
    return without_indices(context.module) or ("(optimizer)" if context.phase == "optimizer" else "")


def phase(context: Context, price: Price) -> str:
    return context.phase
