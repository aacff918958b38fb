"""Notes the code, settings and data that a run loads, and the files that it writes outside its own folder."""

import contextlib
import os
import re
import sys
import threading
import zlib
from typing import Any

from .. import events
from ..frames import is_users
from .notes import Notes

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin")
_LARGEST_SOURCE_BYTES = 1 << 20
# A checkpoint is looked for at the start, and a data set may have millions of files.
_MOST_READS = 10_000
_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?[(\[]|getenv\()\s*["'](\w+)["']|oc\.env:(\w+)""")
# Those that say where a run is placed, which we or the launcher set, and secrets, of which not even a digest is kept.
_NO_SETTING = re.compile(
    r"^(WINDTUNNEL|SLURM|PYTHON|MASTER_|CUDA_VISIBLE|PWD$)|RANK$|WORLD_SIZE$|KEY|TOKEN$|SECRET|PASSW", re.I
)


class FileWatcher:
    def __init__(self, notes: Notes, directory: str, *, study: str) -> None:
        self._notes = notes
        self._directory = os.path.join(directory, "")
        self._study = os.path.join(study, "")
        self._elsewhere = ("/dev/", "/proc/", "/sys/", "/tmp/", os.path.join(os.environ.get("TMPDIR") or "/tmp", ""))
        self._script_folder = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "")
        self._environment = dict(os.environ)
        self._reads: set[str] = set()
        self._thread = threading.local()

    def install(self) -> None:
        handlers = {
            # A file that does not compile is never executed, and one that is cached is not compiled.
            "compile": lambda _, file: self._loaded(file),
            "exec": lambda code: self._loaded(getattr(code, "co_filename", None)),
            "open": self._opened,
            "os.rename": lambda _, destination, *rest: self._wrote(destination),
        }

        def on_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        sys.addaudithook(on_event)
        # A checkpoint is opened in native code, which raises no audit event.
        events.save.before(lambda checkpoint, _: self._handle(self._wrote, checkpoint.target))

    def _handle(self, handler: Any, *arguments: object) -> None:
        # Our own reads and writes raise events too. An error here would become the script's.
        if not getattr(self._thread, "busy", False):
            self._thread.busy = True
            try:
                with contextlib.suppress(Exception):
                    handler(*arguments)
            finally:
                self._thread.busy = False

    def _users_path(self, given: object) -> str | None:
        """The absolute path, unless it is a library's, a cache's, a temporary file's or in the study."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(given))
        inside = path.startswith(self._directory)
        beside_script = path.startswith(self._script_folder)
        if path.startswith(self._study) or (path.startswith(self._elsewhere) and not (inside or beside_script)):
            return None
        own_part = path[len(self._directory) - 1 :] if inside else path
        # The cache of `is_users` would keep every file of a data set.
        return None if "/." in own_part or "/__pycache__/" in path or not is_users.__wrapped__(path) else path

    def _opened(self, given: object, _: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._wrote(given)
        elif flags & (os.O_WRONLY | os.O_RDWR):
            if (path := self._users_path(given)) and self._notes.is_new("append", path):
                self._notes.add("append", path)
        elif len(self._reads) < _MOST_READS and (path := self._users_path(given)) and os.path.isfile(path):
            self._reads.add(path)
            if path.startswith(self._directory) and path.endswith(_SETTINGS_SUFFIXES):
                self._loaded(path)
            is_code = path.endswith(".py") or self._notes.has("source", path)
            if not is_code and self._notes.is_new("data", path):
                status = os.stat(path)
                self._notes.add("data", path, value=f"{status.st_size} {status.st_mtime_ns}")

    def _wrote(self, given: object) -> None:
        if (path := self._users_path(given)) and self._notes.is_new("write", path):
            self._notes.add("rewrite" if path in self._reads else "write", path)

    def _loaded(self, given: object) -> None:
        path = self._users_path(given)
        if not path or not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_SOURCE_BYTES:
            return
        if not self._notes.is_new("source", path):
            return
        with open(path, "rb") as file:
            content = file.read()
        self._notes.add("source", path.removeprefix(self._directory), value=str(zlib.crc32(content)))
        for name in {b"".join(groups).decode() for groups in _VARIABLE.findall(content)}:
            if not _NO_SETTING.search(name):
                digest = zlib.crc32(os.fsencode(self._environment.get(name, "")))
                self._notes.add("variable", name, value=str(digest))
