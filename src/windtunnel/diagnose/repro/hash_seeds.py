"""The hash seed of each run. Chosen, not left to chance, so that runs that differed once differ in each experiment."""

import contextlib
import os
from pathlib import Path

from windtunnel.runtime.interpreter import QueryError, query

FIRST = 1
_CANDIDATES = range(1000, 1016)
_MOST_SETS = 200
# Two strings that collide keep the order in which they came, and we do not know that one. So both must move.
_COUNT_MOVED = """
import sys
del sys.path[0]
import json
moved = [all(next(iter(set(way))) != order[0] for way in (order, order[::-1])) for order in json.load(sys.stdin)]
print("windtunnel:", sum(moved))
"""


def user_fixed_hash_seed() -> bool:
    return os.environ.get("PYTHONHASHSEED", "").isdigit()


def seed_that_reorders(orders: list[list[str]], python: Path) -> int:
    """One under which the most of these sets start with another string. Two labels stay as they are under half."""
    orders, moved = orders[:_MOST_SETS], {}
    for seed in _CANDIDATES if orders else ():
        variables = {"PYTHONHASHSEED": str(seed), "PYTHONPATH": ""}
        moved[seed] = 0
        with contextlib.suppress(QueryError):
            moved[seed] = query(python, ["-S", "-c", _COUNT_MOVED], request=orders, variables=variables)
        if moved[seed] == len(orders):
            break
    return max(moved, key=moved.__getitem__, default=_CANDIDATES[0])
