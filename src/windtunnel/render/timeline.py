"""A predicted step in the Trace Event format, which Perfetto and chrome://tracing open."""

from typing import Any

import msgspec

from windtunnel.core.results.run import Span
from windtunnel.core.secrets import Secrets

_FORMAT = 1
_PROCESS = 1


def timeline_file(spans: list[Span], gpu_name: str, secrets: Secrets) -> bytes:
    tracks = {name: number for number, name in enumerate(dict.fromkeys(span.track for span in spans), start=1)}
    events = [
        _label("process_name", 0, f"One predicted step on {gpu_name}"),
        *(_label("thread_name", number, name) for name, number in tracks.items()),
        *(_event(span, tracks[span.track]) for span in spans),
    ]
    content = {"otherData": {"windtunnel_timeline": _FORMAT}, "displayTimeUnit": "ms", "traceEvents": events}
    return msgspec.json.encode(secrets.mask_all(content))


def _label(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "pid": _PROCESS, "tid": track, "name": kind, "args": {"name": name}}


def _event(span: Span, track: int) -> dict[str, Any]:
    source = span.file and f"{span.file}:{span.line}"
    details = {"phase": span.phase, "module": span.module, "source": source, "shapes": span.shapes}
    return {
        "ph": "X",
        "pid": _PROCESS,
        "tid": track,
        "name": span.name,
        "cat": span.category,
        "ts": round(span.start_seconds * 1e6, 3),
        # Perfetto drops a slice that overlaps the next, as rounding could make it.
        "dur": round(max(span.seconds * 1e6 - 0.003, 0), 3),
        "args": {name: value.encode(errors="replace").decode() for name, value in details.items() if value},
    }
