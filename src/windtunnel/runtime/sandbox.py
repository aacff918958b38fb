"""The parent's side of the sandbox: what it is told before the command starts, and what it did."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.core.results.guard import GuardReport
from windtunnel.core.units.hosts import Endpoint
from windtunnel.runtime.downloads import keep_downloads
from windtunnel.runtime.job import Job

_MAX_LISTED = 100
_DELETED_MARK = ".windtunnel-deleted"
_GUARD_PARTS = ("overlay", "landlock")


@dataclass(frozen=True)
class SandboxPolicy:
    """What may get out."""

    allow_write: tuple[Path, ...] = ()
    allow_network: tuple[Endpoint, ...] = ()
    hides_gpus: bool = False


class Sandbox:
    """For one run of a command. Diverted writes go to `layer`."""

    def __init__(self, policy: SandboxPolicy, job: Job, scratch: Path, layer: Path) -> None:
        self._scratch, self._layer, self._allowed = scratch, layer, _resolve_allowed(policy.allow_write)
        for name in ("tmp", "files", "deleted"):
            (layer / name).mkdir(parents=True, exist_ok=True)
        self.environment = {"TMPDIR": str(layer / "tmp")}
        self.config = {
            "scratch": str(scratch),
            "layer": str(layer),
            "writable": [str(scratch), str(layer), *self._allowed],
            "anchors": _find_anchors(job),
            "skip": _skipped_parts(),
        }
        """The fields are explained in `child/sandbox/confine.py`."""

    def settle(self) -> GuardReport:
        """Keep the complete downloads, and report. No process of the command is left by now."""
        state = next(_read_objects(self._scratch / "guard.json"), {})
        notes = list(_read_objects(self._scratch / "journal"))
        written = dict(written_paths(self._layer))
        kept = keep_downloads(written, notes)
        # The rest of a kept Hub download is blobs and locks, which say nothing to the user.
        caches = tuple(
            {path.partition(mark)[0] for path in kept for mark in ("/models--", "/datasets--") if mark in path}
        )
        changed = {path for path in written if not path.startswith(caches)} - {*kept} | {*_deleted_paths(self._layer)}
        here = os.getcwd() + os.sep
        diverted = sorted(changed, key=lambda path: (not path.startswith(here), "/." in path, path))
        return GuardReport(
            **state,
            allowed=self._allowed,
            diverted=diverted[:_MAX_LISTED],
            diverted_count=len(diverted),
            downloads_kept=kept,
            switched_off=sorted({note["switched_off"] for note in notes if "switched_off" in note}),
        )


@contextlib.contextmanager
def open_sandbox(policy: SandboxPolicy, job: Job, scratch: Path, layer: Path) -> Iterator[Sandbox]:
    yield Sandbox(policy, job, scratch, layer)


def _skipped_parts() -> list[str]:
    parts = os.environ.get("WINDTUNNEL_GUARD_SKIP", "").lower().replace(",", " ").split()
    if unknown := [part for part in parts if part not in _GUARD_PARTS]:
        raise InputError(f"WINDTUNNEL_GUARD_SKIP names {unknown[0]!r}. It takes {' and '.join(_GUARD_PARTS)}.")
    return parts


def _resolve_allowed(paths: Sequence[Path]) -> list[str]:
    resolved = [os.path.realpath(os.path.expanduser(path)) for path in paths]
    for given, path in zip(paths, resolved, strict=True):
        if not os.path.exists(path):
            raise InputError(f"--allow-write {given} does not exist. Create it first, or allow the folder above it.")
    return resolved


def _find_anchors(job: Job) -> list[str]:
    """Folders where the script is likely to write: around it, at home, and wherever its arguments point."""
    named = [word.rpartition("=")[2] for word in job.arguments]
    paths = [".", "~", "/tmp", str(job.script or "."), os.environ.get("HF_HOME", "."), *named, *_links_here()]
    return sorted({_nearest_folder(path) for path in paths})


def _links_here() -> list[str]:
    """Such as `checkpoints -> /scratch/me`."""
    with contextlib.suppress(OSError), os.scandir() as entries:
        return [entry.name for entry in entries if entry.is_symlink() and entry.is_dir()]
    return []


def _nearest_folder(path: str) -> str:
    path = os.path.realpath(os.path.expanduser(path))
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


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
