"""Runs the probes in the user's Python, and outlives their crashes and hangs."""

import json
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from windtunnel.core.results.doctor import Probe
from windtunnel.runtime.scratch import scratch_folder
from windtunnel.runtime.supervisor import Invocation, Supervisor, supervise

_SCRIPT = Path(__file__).parents[3] / "child" / "probes" / "stack.py"
_OUTPUT_BYTES = 262_144
_DETAIL_CHARACTERS = 300
# Without these, the rest can tell us nothing.
_PREREQUISITES = ("environment", "import", "cuda")
PROBES = (
    *_PREREQUISITES,
    "numpy",
    "torchvision",
    "torchaudio",
    "flash_attn",
    "matmul",
    "convolution",
    "attention",
    "all_reduce",
)


@dataclass
class Probed:
    probes: dict[str, Probe] = field(default_factory=dict)
    """Those that applied."""
    facts: dict[str, Any] = field(default_factory=dict)
    output: str = ""
    """What the probes printed, with their errors and warnings."""


def run_probes(python: Path, time_limit_seconds: float, names: Sequence[str] = PROBES, device: str = "cuda") -> Probed:
    """Run each probe with its own time limit. After a crash or a hang, a new child takes up the rest."""
    probed, remaining = Probed(), list(names)
    while remaining:
        with scratch_folder() as folder:
            command = [str(python), "-B", str(_SCRIPT), device, *remaining]
            with supervise(_invocation(command, folder), folder) as supervisor:
                status = _wait(supervisor, folder / "record", time_limit_seconds)
                finished = _collect(folder, probed)
        remaining = remaining[finished:]
        if remaining:
            name = remaining.pop(0)
            probed.probes[name] = _casualty(name, status, time_limit_seconds)
            if name in _PREREQUISITES:
                break
    return probed


def _invocation(command: list[str], folder: Path) -> Invocation:
    (folder / "record").touch()
    caches = dict.fromkeys(("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"), str(folder))
    environment = {**os.environ, **caches, "WINDTUNNEL_PROBE_FOLDER": str(folder)}
    return Invocation(command, environment, has_input=False, output=folder / "output")


def _wait(supervisor: Supervisor, record: Path, time_limit_seconds: float) -> int | None:
    """The exit status, or None if one probe took too long."""
    size, deadline = 0, time.monotonic() + time_limit_seconds
    while not (has_ended := supervisor.has_ended()) and time.monotonic() < deadline:
        if record.stat().st_size > size:
            size, deadline = record.stat().st_size, time.monotonic() + time_limit_seconds
    returncode = supervisor.stop().returncode
    return returncode if has_ended else None


def _collect(folder: Path, probed: Probed) -> int:
    """Add what one child wrote, and return how many probes it got through."""
    entries = [json.loads(line) for line in (folder / "record").read_text(encoding="ascii").split("\n")[:-1]]
    for entry in entries:
        probed.facts |= entry["facts"]
        if entry["outcome"] != "skipped":
            detail = entry["error"] and entry["error"][:_DETAIL_CHARACTERS]
            probed.probes[entry["name"]] = Probe(name=entry["name"], outcome=entry["outcome"], detail=detail)
    with (folder / "output").open("rb") as output:
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        probed.output += output.read(_OUTPUT_BYTES).decode(errors="replace")
    return len(entries)


def _casualty(name: str, status: int | None, time_limit_seconds: float) -> Probe:
    if status is None:
        return Probe(name=name, outcome="timed-out", detail=f"gave no answer in {time_limit_seconds:g} s")
    how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
    return Probe(name=name, outcome="crashed", detail=f"Python {how}")
