"""The scratch folder, and what the guard is told about the file system."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.runtime.job import Job
from windtunnel.runtime.signals import uninterrupted

_LEAST_ROOM_BYTES = 1 << 16
# A socket's path ends at 103 bytes on macOS, and loader workers make theirs 34 below the script's TMPDIR, which is 16
# below ours. macOS's own folder is longer than this.
_LONGEST_PARENT = 53


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix="wt-", dir=_choose_parent()))
    except OSError as error:
        raise InputError(f"Cannot make a scratch folder: {error.strerror}. Set TMPDIR to a folder with room.") from None
    try:
        check_room(folder)
        yield folder
    finally:
        with uninterrupted():
            delete_folder(folder)


def _choose_parent() -> str:
    """The temporary folder, or /tmp where that is on the same disk and the other's name is too long for sockets."""
    chosen, short = os.path.realpath(tempfile.gettempdir()), os.path.realpath("/tmp")
    is_long = len(os.fsencode(chosen)) > _LONGEST_PARENT
    if is_long and os.access(short, os.W_OK) and os.stat(short).st_dev == os.stat(chosen).st_dev:
        return short
    return chosen


def check_room(scratch: Path) -> None:
    """By writing, which also meets a quota. Whatever else failed on a full disk, this is the cause."""
    try:
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.write(os.urandom(_LEAST_ROOM_BYTES))
    except OSError as error:
        raise InputError(
            f"Cannot write to the scratch folder in {scratch.parent}: {error.strerror}. It takes all that the script "
            "writes. Set TMPDIR to a folder with more room."
        ) from None


def delete_folder(folder: Path) -> None:
    """Also where the script or the overlay left folders without permissions."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def resolve_allowed(paths: Sequence[Path]) -> list[str]:
    resolved = [os.path.realpath(os.path.expanduser(path)) for path in paths]
    for given, path in zip(paths, resolved, strict=True):
        if not os.path.exists(path):
            raise InputError(f"--allow-write {given} does not exist. Create it first, or allow the folder above it.")
    return resolved


def find_anchors(job: Job) -> list[str]:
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
