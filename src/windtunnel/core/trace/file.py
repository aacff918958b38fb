"""A trace as a file: a header line, then a JSON list of entries per line, so that a crash leaves a readable start.

An entry is its type's name and its fields. A shared object is written whole the first time, and by number after that.
"""

import json
import os
import threading
from io import BufferedWriter, FileIO
from pathlib import Path
from typing import Any, get_args

from .entries import Entry
from .shared import SHARED

FILE_NAME = "trace.jsonl"
OTHER_PROCESS_FILE_NAME = "other-process"
"""Made beside the trace, holding `LINE:FILE`, when a second process uses the GPU."""
_HEADER = b'{"windtunnel_trace": 1}\n'
_BATCH_ENTRIES = 4096
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*get_args(Entry), *SHARED)}


class TraceWriter:
    """Appends entries to a file. Without a path, and in a forked process, it drops them.

    It holds no descriptor, since the script may close that and be given its number for a file of its own.
    """

    def __init__(self, path: Path | None) -> None:
        self._pending: list[Entry] = []
        self._numbers: dict[object, dict[str, int]] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._path = path
        if path:
            path.write_bytes(_HEADER)

    def add(self, entry: Entry) -> None:
        self._pending.append(entry)
        if len(self._pending) >= _BATCH_ENTRIES:
            self.flush()

    def flush(self) -> None:
        if self._pid != os.getpid():
            self._pending.clear()
            return
        with self._lock:
            batch = [(type(entry).__name__, entry) for entry in self._pending[:]]
            del self._pending[: len(batch)]
            # After a write that failed there is no other: a trace with a hole would pass for a whole one.
            path, self._path = self._path, None
            if path:
                line = json.dumps(batch, default=self._encode, separators=(",", ":"), check_circular=False)
                with BufferedWriter(FileIO(path, "a")) as file:  # Past `open`, which the guard and the script patch.
                    file.write(line.encode() + b"\n")
                self._path = path

    def _encode(self, shared: object) -> object:
        if known := self._numbers.get(shared):
            return known
        reference = self._numbers[shared] = {"#": len(self._numbers)}
        return {**reference, "type": type(shared).__name__, "fields": _fields_of(shared)}


def _fields_of(shared: Any) -> list[Any]:
    return [getattr(shared, name) for name in shared.__dataclass_fields__]


def read_trace(path: Path) -> list[Entry]:
    """All entries of the file, up to the last whole line."""
    shared: dict[int, object] = {}

    def decode(fields: dict[str, Any]) -> object:
        if "type" in fields and "#" in fields:
            shared[fields["#"]] = _TYPES[fields["type"]](*fields["fields"])
        return shared[fields["#"]] if "#" in fields else fields

    entries: list[Entry] = []
    with path.open("rb") as file:
        if not _HEADER.startswith(file.readline()):
            raise ValueError(f"{path} is not a trace of this version")
        for line in file:
            if line.endswith(b"\n"):
                entries += [_TYPES[name](*fields) for name, fields in json.loads(line, object_hook=decode)]
    return entries
