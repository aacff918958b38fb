"""Adding complete downloads to the real caches, so that the next run need not fetch them. Nothing real is replaced."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from windtunnel.core.units.numbers import format_bytes
from windtunnel.runtime.streams import say

_HUB_FILE = re.compile(r"(.*/(?:models|datasets|spaces)--[^/]+)/(blobs|snapshots|refs)/(.+)")
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SLOW_FROM_BYTES = 1 << 30


def keep_downloads(written: Mapping[str, Path], notes: Iterable[Mapping[str, Any]]) -> list[str]:
    """`written` maps each path that the script wrote to its diverted copy. Returns the downloads that were kept."""
    kept = [note["download"] for note in notes if _is_as_downloaded(written.get(note.get("download", "")), note)]
    kept = [path for path in kept if _publish(written[path], path)]
    hub = [match for path in written if (match := _HUB_FILE.fullmatch(path))]
    if (size_bytes := sum(512 * written[match[0]].lstat().st_blocks for match in hub)) > _SLOW_FROM_BYTES:
        say(f"Checking {format_bytes(size_bytes)} of downloads, to keep the complete ones in the Hub's cache.")
    for kind, is_sound in (("blobs", _matches_digest), ("snapshots", _links_to_blob), ("refs", _names_snapshot)):
        for match in (match for match in hub if match[2] == kind):
            with contextlib.suppress(OSError, ValueError):
                path, copy = match[0], written[match[0]]
                if is_sound(copy, Path(path), Path(match[1])) and _publish(copy, path) and kind == "snapshots":
                    kept.append(path)
    return kept


def _is_as_downloaded(copy: Path | None, note: Mapping[str, Any]) -> bool:
    status = copy.lstat() if copy else None
    return status is not None and (status.st_size, status.st_mtime_ns) == (note["size_bytes"], note["modified_ns"])


def _matches_digest(copy: Path, path: Path, _repository: Path) -> bool:
    """The Hub names a blob by its SHA-256, or by Git's SHA-1, so a partial or made-up one gives itself away."""
    status = copy.lstat()
    is_hollow = status.st_size > (1 << 20) + 100 * 512 * status.st_blocks  # Not worth reading gigabytes of zeros.
    if not _DIGEST.fullmatch(path.name) or is_hollow or not copy.is_file() or os.path.lexists(path):
        return False
    digest = hashlib.sha256() if len(path.name) == 64 else hashlib.sha1(b"blob %d\0" % status.st_size)
    with copy.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest() == path.name


def _links_to_blob(copy: Path, path: Path, repository: Path) -> bool:
    blob = Path(os.path.normpath(path.parent / copy.readlink()))
    return blob.parent == repository / "blobs" and blob.is_file()


def _names_snapshot(copy: Path, _path: Path, repository: Path) -> bool:
    commit = copy.read_text() if copy.is_file() else ""
    return bool(_DIGEST.fullmatch(commit)) and (repository / "snapshots" / commit).is_dir()


def _publish(copy: Path, path: str) -> bool:
    """The file appears whole or not at all."""
    if os.path.lexists(path):
        return False
    partial = Path(f"{path}.{os.getpid()}.incomplete")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(copy, partial, follow_symlinks=False)
        partial.rename(path)
    except OSError:  # A full or read-only cache costs the user one more download, and no more.
        return False
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return True
