"""A copy-on-write view of the file system, for the folders that no overlay covers.

`files/PATH` holds what the script wrote at PATH. A mark in `deleted/PATH` hides the real PATH and all beneath it. Both
are on disk, so every process of the script sees the same view. This module calls `posix`, since `os` is patched.
"""

import contextlib
import errno
import os
import posix
import stat
from collections.abc import Iterable
from io import FileIO

DELETED_MARK = ".windtunnel-deleted"
SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
SHARED_MEMORY = "/dev/shm"
"""The one place among those where people keep files."""
_MAX_LINKS = 40


def error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def mode_of(place: str) -> int:
    """The type and permissions of what is really there, or 0."""
    try:
        return posix.lstat(place).st_mode
    except (OSError, ValueError):
        return 0


class Layer:
    """A *path* is absolute and free of links, as the script sees it. A *place* is where that really is."""

    def __init__(self, folder: str, direct: Iterable[str]) -> None:
        self._files, self._deleted, self._used_flag = f"{folder}/files", f"{folder}/deleted", f"{folder}/used"
        self._direct = tuple(path.rstrip("/") + "/" for path in direct)

    def is_used(self) -> bool:
        """Whether any process has written here. Until then every read is left alone."""
        return posix.access(self._used_flag, os.F_OK)

    def is_direct(self, path: str) -> bool:
        """Whether a write there needs no help: it is allowed, an overlay takes it, or it is no file."""
        path += "/"
        is_system = path.startswith(SYSTEM_FOLDERS) and not path.startswith(SHARED_MEMORY + "/")
        return is_system or path.startswith(self._direct)

    def path_of(self, place: str) -> str:
        return place[len(self._files) :] if place.startswith(self._files + "/") else place

    def resolve(self, name: str, *, follow: bool) -> str:
        """The path that an absolute name leads to, through links both real and diverted."""
        path, parts, links = "", name.split("/")[::-1], 0
        while parts:
            part = parts.pop()
            if part in ("", "."):
                continue
            path = path.rpartition("/")[0] if part == ".." else f"{path}/{part}"
            # Links in /proc name open files, and cannot be followed as text.
            if (parts or follow) and not path.startswith("/proc/") and stat.S_ISLNK(mode_of(self.place(path))):
                if (links := links + 1) > _MAX_LINKS:
                    raise error(errno.ELOOP, name)
                target = posix.readlink(self.place(path))
                path = "" if target.startswith("/") else path.rpartition("/")[0]
                parts += target.split("/")[::-1]
        return self.path_of(path) or "/"

    def place(self, path: str) -> str:
        """Where to read. A folder that is both real and diverted is the real one."""
        if self.is_direct(path):
            return path
        diverted = self._files + path
        mode = mode_of(diverted)
        if (mode and not (stat.S_ISDIR(mode) and stat.S_ISDIR(mode_of(path)))) or self._is_hidden(path):
            return diverted
        return path

    def place_to_write(self, path: str, *, keep_content: bool = True) -> str:
        """Where to write. What is really there is copied first, and what the user may not write is refused."""
        if self.is_direct(path):
            return path
        diverted, mode = self._files + path, mode_of(self.place(path))
        if mode_of(diverted):
            return diverted
        if not mode:
            self._check_folder_of(path)
        elif not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return path  # A pipe or a device holds nothing to lose.
        self._mark_used()
        _make_folders(os.path.dirname(diverted))
        if mode:
            copy_entry(path, diverted, keep_content=keep_content)
        return diverted

    def names_in(self, path: str) -> dict[str, str]:
        """The place of each entry of a folder."""
        place = self.place(path)
        folder = path.rstrip("/")
        names = posix.listdir(place)
        if not self.is_merged(path):
            return {name: f"{place.rstrip('/')}/{name}" for name in names}
        with contextlib.suppress(OSError):
            names += posix.listdir(self._files + path)
        places = {name: self.place(f"{folder}/{name}") for name in names}
        return {name: place for name, place in places.items() if mode_of(place)}

    def is_merged(self, path: str) -> bool:
        """Whether a folder's entries differ from the real ones."""
        return not self.is_direct(path) and bool(mode_of(self._files + path) or mode_of(self._deleted + path))

    def remove(self, path: str) -> None:
        """Take away a file, or a folder that looks empty."""
        self._check_folder_of(path)
        self._mark_used()
        if mode_of(path) and not self._is_hidden(path):
            _make_folders(self._deleted + path)
            FileIO(f"{self._deleted}{path}/{DELETED_MARK}", "w").close()
        if mode := mode_of(self._files + path):
            (posix.rmdir if stat.S_ISDIR(mode) else posix.unlink)(self._files + path)

    def _is_hidden(self, path: str) -> bool:
        marks = self._deleted
        for part in path.split("/")[1:]:
            marks = f"{marks}/{part}"
            if not posix.access(marks, os.F_OK):
                return False
            if posix.access(f"{marks}/{DELETED_MARK}", os.F_OK):
                return True
        return False

    def _check_folder_of(self, path: str) -> None:
        folder = self.place(os.path.dirname(path))
        if not stat.S_ISDIR(mode := mode_of(folder)):
            raise error(errno.ENOTDIR if mode else errno.ENOENT, path)
        if not posix.access(folder, os.W_OK):
            raise error(errno.EACCES, path)

    def _mark_used(self) -> None:
        FileIO(self._used_flag, "w").close()


def _make_folders(place: str) -> None:
    if not mode_of(place):
        _make_folders(os.path.dirname(place))
        with contextlib.suppress(FileExistsError):  # Another process was first.
            posix.mkdir(place)


def copy_entry(source: str, target: str, *, keep_content: bool = True) -> None:
    """Copy a file, a link, or a folder without its entries, from place to place."""
    status = posix.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    if stat.S_ISDIR(status.st_mode):
        _make_folders(target)
        return
    with FileIO(target, "w") as copy:
        if keep_content:
            with FileIO(source) as original:
                while chunk := original.read(1 << 20):
                    copy.write(chunk)
    posix.chmod(target, stat.S_IMODE(status.st_mode))
    posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
