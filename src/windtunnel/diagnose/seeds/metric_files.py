"""Finds the metric files that one run wrote, and keeps a copy, since the next run may overwrite them."""

import contextlib
import glob
import os
import shutil
import zlib
from collections.abc import Container
from pathlib import Path
from typing import IO, NamedTuple

_CHUNK_BYTES = 1 << 20


class _State(NamedTuple):
    modified_ns: int
    size_bytes: int
    digest: int


def find_files(path: str) -> list[Path]:
    """From oldest to newest. A folder stands for the TensorBoard files under it, and `*` for any name."""
    files: set[Path] = set()
    for match in map(Path, glob.glob(path.replace("[", "[[]"), recursive=True)):
        files.update(match.rglob("*tfevents*") if match.is_dir() else [match])
    return sorted((file for file in files if file.is_file()), key=lambda file: (file.stat().st_mtime_ns, file))


class MetricFiles:
    """Made before the run starts, so that what an earlier run left is not taken for this one's."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._before: dict[Path, _State] = {}
        with contextlib.suppress(OSError):
            for file in find_files(path) if path else []:
                stat = file.stat()
                # Event files are many and large, and no run adds to another's.
                digest = 0 if "tfevents" in file.name else _digest(file, stat.st_size)
                self._before[file] = _State(stat.st_mtime_ns, stat.st_size, digest)

    def keep(self, destination: Path, begun_anew: Container[str]) -> list[str]:
        """Copy what has changed, and return the copies' relative paths.

        A file that was begun anew is all the run's own, even if it opens with just what the last run wrote.
        """
        changed = list(filter(self._has_changed, find_files(self._path))) if self._path else []
        top = os.path.commonpath([file.parent for file in changed] or [Path("/")])
        names = [os.path.relpath(file, top) for file in changed]
        for file, name in zip(changed, names, strict=True):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as source, (destination / name).open("wb") as copy:
                if str(file) not in begun_anew:
                    self._skip_earlier_runs(file, source, copy)
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
        return names

    def _has_changed(self, file: Path) -> bool:
        before, now = self._before.get(file), file.stat()
        return before is None or (before.modified_ns, before.size_bytes) != (now.st_mtime_ns, now.st_size)

    def _skip_earlier_runs(self, file: Path, source: IO[bytes], copy: IO[bytes]) -> None:
        """Where the run added lines to a file, only those are its own, with a table's header."""
        before = self._before.get(file)
        if not before or not 0 < before.size_bytes < file.stat().st_size:
            return
        source.seek(before.size_bytes - 1)
        was_appended_to = source.read(1) == b"\n" and _digest(file, before.size_bytes) == before.digest
        source.seek(0)
        if was_appended_to:
            if file.suffix.lower() in (".csv", ".tsv"):
                copy.write(source.readline())
            source.seek(before.size_bytes)


def _digest(file: Path, size_bytes: int) -> int:
    digest = 0
    with file.open("rb") as stream:
        while chunk := stream.read(min(_CHUNK_BYTES, size_bytes - stream.tell())):
            digest = zlib.crc32(chunk, digest)
    return digest
