"""What `os.scandir` returns for a folder whose entries lie in several places."""

import os
from collections.abc import Iterator, Mapping
from typing import Any


class Entry:
    """An `os.DirEntry`, which Python code cannot make."""

    def __init__(self, folder: Any, name: str, place: str) -> None:
        self.name: Any = name
        if isinstance(folder, bytes):
            self.name = os.fsencode(name)
        self.path: Any = name if isinstance(folder, int) else os.path.join(folder or ".", self.name)
        # A relative link must be followed from where the script sees it.
        self._seen_at = place if isinstance(folder, int) else os.path.abspath(self.path)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._seen_at, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._seen_at)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._seen_at) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._seen_at) and (follow_symlinks or not self.is_symlink())


class Listing(Iterator[Entry]):
    def __init__(self, folder: Any, places: Mapping[str, str]) -> None:
        self._entries = iter([Entry(folder, name, place) for name, place in places.items()])

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
