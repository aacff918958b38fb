"""Explains a file: a log with an out-of-memory message in it, or a memory snapshot."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil
from msgspec.structs import replace

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu, find_gpu
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.oom import ExplainedFailure, OomCause, OomReport, SnapshotSummary
from windtunnel.core.units.numbers import MIB, format_bytes
from windtunnel.core.units.text import input_name, open_input, read_lines
from windtunnel.diagnose.oom.causes import judge
from windtunnel.diagnose.oom.failure import NO_STACK, Failure, account, as_parts
from windtunnel.diagnose.oom.fixes import RECORD_A_SNAPSHOT, advise, versions_of
from windtunnel.diagnose.oom.log import find_failures
from windtunnel.diagnose.oom.plain_pickle import is_pickle
from windtunnel.diagnose.oom.snapshot import MemoryHistory, read_snapshot

MAX_SNAPSHOT_BYTES = 512 * MIB
_MEMORY_PER_SNAPSHOT_BYTE = 16
_START_BYTES = MIB
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff")
_RECORD_LESS = "Record less, with torch.cuda.memory._record_memory_history(max_entries=100_000, stacks='python')."
_WHAT_IS_READ = (
    "`windtunnel oom` reads the out-of-memory errors of PyTorch, TensorFlow and JAX, and PyTorch memory snapshots."
)


def explain_file(path: Path, gpu: Gpu | None = None) -> OomReport:
    """The report on a log or a snapshot. `gpu` stands in where the file does not say how large the card is."""
    name = input_name(path)
    with open_input(path) as stream:
        start = stream.read(_START_BYTES)
        if start.startswith(_ARCHIVES):
            raise InputError(f"{name} is compressed or an archive. Unpack it first. {_WHAT_IS_READ}")
        if start.startswith(_PICTURES):
            raise InputError(f"{name} is a picture. Give the text of the error itself.")
        whole = io.BufferedReader(_Resumed(start, stream))
        if not is_pickle(start):
            return _explain_log(whole, name, gpu)
        if path.is_file() and path.stat().st_size > MAX_SNAPSHOT_BYTES:
            raise _too_large(name)
        return _explain_snapshot(_read_up_to_limit(whole, name), name, gpu)


class _Resumed(io.RawIOBase):
    """A stream with its start put back, as a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        # A terminal would wait for a second Ctrl-D if it were read past its end.
        self._rest = rest if len(start) == _START_BYTES else io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _explain_log(stream: IO[bytes], name: str, gpu: Gpu | None) -> OomReport:
    best: Failure | None = None
    best_rank = (False, False, False, 0)
    kinds: Counter[str] = Counter()
    for failure in find_failures(read_lines(stream)):
        _size_the_card(failure, gpu)
        kind, real = judge(failure).kind, "recovered" not in failure.tags
        kinds[kind] += real
        # The last of the most telling: a job often survives its first, and its last words are often an echo.
        rank = (real, kind != "unknown", failure.request is not None, min(failure.detail, 4))
        if rank >= best_rank:
            best, best_rank = failure, rank
    if best is None:
        raise InputError(
            f"Found no out-of-memory message in {name}. {_WHAT_IS_READ} A job that ends with only 'Killed' or exit "
            "status 137 most often ran out of the host's memory. For other CUDA errors, try `windtunnel doctor`."
        )
    report = _explain_failure(best, kinds.total())
    return replace(report, findings=[*report.findings, *_mixed_causes(kinds)])


def _explain_failure(failure: Failure, count: int) -> OomReport:
    verdict, shares = judge(failure), account(failure)
    explained = ExplainedFailure(
        framework=failure.framework,
        versions=versions_of(failure),
        device=failure.device,
        requested_bytes=failure.request,
        capacity_bytes=failure.capacity,
        limit_bytes=failure.limit,
        parts=as_parts(shares),
        file=failure.file,
        line=failure.line,
        script=failure.script,
        stage=failure.stage,
    )
    findings = advise(failure, verdict, shares)
    return OomReport(cause=verdict.as_cause(), failure=explained, failure_count=count, findings=findings)


def _size_the_card(failure: Failure, gpu: Gpu | None) -> None:
    if failure.capacity is not None or "host" in failure.tags:
        return
    if gpu is None and failure.card:
        with suppress(InputError):
            gpu = find_gpu(failure.card)
    # One name can cover several sizes of card, so a size that the figures belie is not used.
    if gpu is not None and gpu.capacity_bytes >= max(failure.limit or 0, failure.reserved or 0):
        failure.capacity = gpu.capacity_bytes


def _mixed_causes(kinds: Counter[str]) -> Iterator[Finding]:
    known = [f"{count:,} {kind}" for kind, count in kinds.most_common() if count and kind != "unknown"]
    if len(known) > 1:
        yield Finding(
            code="several-causes",
            severity="info",
            message=f"The log's failures differ: {', '.join(known)}. This report explains the last with full figures.",
            fix=Fix("Give one message alone to have that one explained."),
        )


def _read_up_to_limit(stream: IO[bytes], name: str) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(MIB):
        content.write(chunk)
        if content.tell() > MAX_SNAPSHOT_BYTES:
            raise _too_large(name)
    return content.getvalue()


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {format_bytes(MAX_SNAPSHOT_BYTES)} for a snapshot. {_RECORD_LESS}")


def _explain_snapshot(data: bytes, name: str, gpu: Gpu | None) -> OomReport:
    if (needed := _MEMORY_PER_SNAPSHOT_BYTE * len(data)) > psutil.virtual_memory().available:
        raise InputError(f"Reading {name} takes about {format_bytes(needed)}, which is not free here. {_RECORD_LESS}")
    try:
        histories = {device: MemoryHistory(recording) for device, recording in read_snapshot(data).items()}
    except ValueError as error:
        raise InputError(f"Cannot read {name} as a PyTorch memory snapshot: {error}.") from error
    device, history = max(histories.items(), key=lambda item: (bool(item[1].failure_moments), item[1].peak_bytes))
    summary = history.summary(device, len(histories))
    if failure := history.last_failure(device):
        _size_the_card(failure, gpu)
        report = _explain_failure(failure, len(history.failure_moments))
    else:
        report = OomReport(cause=OomCause(kind="unknown", summary="The snapshot records no failure."))
    return replace(report, snapshot=summary, findings=[*report.findings, *_snapshot_findings(summary)])


def _snapshot_findings(summary: SnapshotSummary) -> Iterator[Finding]:
    for growth in [each for each in summary.growth if each.steady and each.size_bytes >= MIB][:3]:
        yield Finding(
            code="keeps-growing",
            severity="warning",
            message=(
                f"{growth.block_count:,} blocks from {growth.site.label}, {format_bytes(growth.size_bytes)} in all, "
                "piled up throughout the recording. If it covers several steps, that is a leak."
            ),
            fix=Fix(
                "Look for a list, a cache or a running sum that keeps tensors or their graph. Keep .item() instead."
            ),
            file=growth.site.file,
            line=growth.site.line,
        )
    if not summary.event_count:
        message = "The snapshot has no history, so it shows the moment it was taken instead of the peak."
        yield Finding(
            code="no-history", severity="info", message=message, fix=Fix("Record one:", code=RECORD_A_SNAPSHOT)
        )
    elif summary.holders and summary.holders[0].site == NO_STACK:
        message = "The largest share has no stack: it is older than the recording, or from a thread without Python."
        fix = Fix("Start recording before the model is built, with stacks='all'.")
        yield Finding(code="no-stacks", severity="info", message=message, fix=fix)
