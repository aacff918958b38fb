"""Rehearse the networks whose times were published, once, and keep their traces in a folder."""

import os
import shlex
from pathlib import Path

from msgspec.structs import replace

from windtunnel.core.hardware import find_gpu
from windtunnel.core.trace.entries import Alloc, Entry, Free, Sync
from windtunnel.core.trace.file import TraceWriter, read_trace
from windtunnel.core.world import make_world
from windtunnel.rehearsal import OLDEST_TORCH, Setup
from windtunnel.rehearsal.rehearse import observe
from windtunnel.runtime import find_interpreter, make_job

_ROOM_FOR_ANY_BATCH_BYTES = 1 << 40


def traces_of(script: str, jobs: list[str], gpu: str, folder: Path) -> dict[str, list[Entry]]:
    """For each job, what the script beside this file does between its two calls of `torch.cuda.synchronize`."""
    paths = {job: folder / f"{Path(script).stem}-{gpu}-{job.replace(':', '-')}.jsonl" for job in jobs}
    if missing := [job for job, path in paths.items() if not path.exists()]:
        entries = _rehearse([str(Path(__file__).resolve().with_name(script)), *missing], gpu, 1, "all")
        marks = [at for at, entry in enumerate(entries) if type(entry) is Sync and entry.cause == "synchronize"]
        for job, start, end in zip(missing, marks[::2], marks[1::2], strict=True):
            _keep(entries[start + 1 : end + 1], paths[job])
    return {job: read_trace(path) for job, path in paths.items()}


def trace_of_job(row: dict[str, str], measurements: Path, folder: Path) -> list[Entry]:
    """Two steps of a row of `jobs.csv`."""
    path = folder / f"{row['id']}.jsonl"
    if not path.exists():
        os.chdir(measurements)  # The rows name their model files from there.
        _keep(_rehearse(["job.py", *shlex.split(row["args"])], row["gpu"], int(row["gpus"]), 2), path)
    return read_trace(path)


def _rehearse(words: list[str], gpu: str, gpus: int, steps: int | str) -> list[Entry]:
    setup = Setup(
        job=make_job(words, None),
        gpu=replace(find_gpu(gpu), capacity_bytes=_ROOM_FOR_ANY_BATCH_BYTES),
        interpreter=find_interpreter(None, oldest_torch=OLDEST_TORCH),
        steps=steps,
        world=make_world(gpus),
    )
    return [entry for entry in observe(setup, "stderr").seen.trace if not isinstance(entry, Alloc | Free)]


def _keep(entries: list[Entry], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = TraceWriter(path)
    for entry in entries:
        writer.add(entry)
    writer.flush()
