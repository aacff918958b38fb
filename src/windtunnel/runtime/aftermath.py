"""What the guard did, read from the scratch folder once the script has ended."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from windtunnel.core.results.guard import GuardReport
from windtunnel.runtime.downloads import keep_downloads

_MOST_LISTED = 100
_DELETED_MARK = ".windtunnel-deleted"


def settle(scratch: Path, layer: Path, allowed: list[str]) -> GuardReport:
    """Keep the complete downloads, and report."""
    state = next(_read_objects(scratch / "guard.json"), {})
    notes = list(_read_objects(scratch / "journal"))
    written = dict(written_paths(layer))
    kept = keep_downloads(written, notes)
    # The rest of a kept Hub download is blobs and locks, which say nothing to the user.
    caches = tuple({path.partition(mark)[0] for path in kept for mark in ("/models--", "/datasets--") if mark in path})
    changed = {path for path in written if not path.startswith(caches)} - {*kept} | {*_deleted_paths(layer)}
    here = os.getcwd() + os.sep
    diverted = sorted(changed, key=lambda path: (not path.startswith(here), "/." in path, path))
    return GuardReport(
        **state,
        allowed=allowed,
        diverted=diverted[:_MOST_LISTED],
        diverted_count=len(diverted),
        downloads_kept=kept,
        switched_off=sorted({note["switched_off"] for note in notes if "switched_off" in note}),
    )


def written_paths(layer: Path) -> Iterator[tuple[str, Path]]:
    """Each file and empty new folder in the layer, as the script named it and as it lies there."""
    root = str(layer / "files")
    for folder, folders, files in os.walk(root):
        path = folder.removeprefix(root)
        if path and not folders and not files and not os.path.isdir(path):
            yield path, Path(folder)
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from ((f"{path}/{name}", Path(folder, name)) for name in files + links)
        folders[:] = [name for name in folders if name != "__pycache__"]


def _deleted_paths(layer: Path) -> Iterator[str]:
    root = str(layer / "deleted")
    for folder, folders, files in os.walk(root):
        if _DELETED_MARK in files:
            yield folder.removeprefix(root)
            folders.clear()


def _read_objects(file: Path) -> Iterator[dict[str, Any]]:
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):  # A process was killed in the middle of a line.
            yield json.loads(line)
