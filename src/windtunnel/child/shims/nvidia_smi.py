"""`nvidia-smi` for the virtual GPUs of a node, which it shows as idle."""

import argparse
import json
import os
import sys
from typing import Any

from ...core.scratch import Scratch
from ...core.world import Machine, find_world

# The first driver for CUDA 13.0, which torch's default wheels need.
_DRIVER, _CUDA = "580.65.06", "13.0"
_MIB = 1 << 20
_UNITS = {"memory": "MiB", "utilization": "%"}


class _Card:
    """Notes each fact that is read, so that `--compare` rehearses again for a card that would answer otherwise."""

    def __init__(self, facts: dict[str, Any], scratch: Scratch) -> None:
        self._facts, self._file = facts, os.path.join(scratch.task, "facts")

    def read(self, name: str) -> Any:
        with open(self._file, "a", encoding="utf-8") as file:
            file.write(json.dumps([name, self._facts[name]]) + "\n")
        return self._facts[name]


def nvidia_smi(scratch: Scratch, words: list[str]) -> None:
    settings = scratch.read_config()["settings"]
    card = _Card(settings["card"], scratch)
    count = find_world(Machine(*settings["machine"]), 0, os.environ).gpus_per_node
    parser = argparse.ArgumentParser("nvidia-smi", allow_abbrev=False, add_help=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", default="")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    given, others = parser.parse_known_args(words)
    indices = [int(each) for each in given.id.split(",") if each.isdecimal()] or list(range(count))
    if max(indices) >= count:
        print("No devices were found")
        sys.exit(6)
    if given.list_gpus:
        for index in indices:
            print(f"GPU {index}: {card.read('name')} (UUID: {_uuid(index)})")
    elif given.query_gpu:
        _print_query(card, indices, count, given.query_gpu.replace(" ", "").split(","), given.format)
    elif not any(word.startswith("--query-") for word in others):  # Those list processes, and there are none.
        _print_table(card, indices)


def _print_query(card: _Card, indices: list[int], count: int, fields: list[str], form: str) -> None:
    units = [_UNITS.get(field.partition(".")[0]) for field in fields]
    if "noheader" not in form:
        print(", ".join(f"{field} [{unit}]" if unit else field for field, unit in zip(fields, units, strict=True)))
    for index in indices:
        values = [_answer(card, field.removeprefix("gpu_"), index, count) for field in fields]
        if "nounits" not in form:
            values = [f"{value} {unit}" if unit else value for value, unit in zip(values, units, strict=True)]
        print(*values, sep=", ")


def _answer(card: _Card, field: str, index: int, count: int) -> object:
    if field in ("memory.total", "memory.free"):
        return card.read("capacity_bytes") // _MIB
    if field == "compute_cap":
        return "{}.{}".format(*card.read("compute_capability"))
    if field == "name":
        return card.read("name")
    known = {"index": index, "count": count, "uuid": _uuid(index), "driver_version": _DRIVER}
    return known.get(field, 0 if field.partition(".")[0] in _UNITS else "[N/A]")


def _print_table(card: _Card, indices: list[int]) -> None:
    name, total = card.read("name"), card.read("capacity_bytes") // _MIB
    rule = f"+{'-' * 77}+"
    rows = [f"NVIDIA-SMI {_DRIVER}    Driver Version: {_DRIVER}    CUDA Version: {_CUDA}", "GPU  Name"]
    rows += [f"{index:>3}  {name:<44} 0MiB / {total}MiB      0%" for index in indices]
    print(rule, *(f"| {row:<75} |" for row in rows), rule, sep="\n")


def _uuid(index: int) -> str:
    return f"GPU-00000000-0000-0000-0000-{index:012x}"
