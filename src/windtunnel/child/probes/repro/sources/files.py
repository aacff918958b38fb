"""What the script takes from outside: files, the order of a folder's entries, other programs and the network."""

import builtins
import io
import os
import posix
from functools import partial
from types import ModuleType
from typing import Any

from ....imports import when_imported
from ....patches import Function, replace, wrap
from ..callers import caller, direct_place
from ..probe import Probe

_MOST_NOTED = 5000
_ENTROPY_DEVICES = ("/dev/urandom", "/dev/random")
_ENTROPY_BYTES = 1 << 20
_LISTERS = ("/glob.py", "/pathlib.py", "/pathlib/_local.py", "/pathlib/__init__.py", "/os.py", "<frozen os>")


def watch(probe: Probe) -> None:
    files = _Files(probe)
    wrap(io, "open", files.open)
    replace(builtins, "open", io.open)
    wrap(os, "stat", files.look)
    wrap(os, "listdir", files.list)
    wrap(os, "scandir", files.list)
    wrap(os, "popen", partial(_meet, probe, "program", ()))
    when_imported(
        "subprocess", partial(_patch, "Popen.communicate", partial(_meet, probe, "program", ("/subprocess.py",)))
    )
    when_imported("http.client", partial(_patch, "HTTPConnection.getresponse", partial(_meet_network, probe)))


class _Files:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._noted: set[tuple[str, str]] = set()

    def _note(self, how: str, name: Any) -> None:
        if len(self._noted) >= _MOST_NOTED or not isinstance(name, (str, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(name))
        if (how, path) in self._noted or "-packages/" in path or path.startswith(("/proc/", "/sys/", "/dev/")):
            return
        self._noted.add((how, path))
        (file, line), through = caller()
        if file and through != "import":
            self._probe.note(
                "access", how=how, path=path, version=_version(path), file=file, line=line, step=self._probe.steps + 1
            )

    def open(self, original: Function, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, str) and file in _ENTROPY_DEVICES:
            place = direct_place()
            if place and self._probe.meet("entropy", place) == "pinned":
                return io.BytesIO(self._probe.fixed_bytes(place, _ENTROPY_BYTES))
        if "r" in mode:
            self._note("read", file)
        return original(file, mode, *args, **options)

    def look(self, original: Function, path: Any, **options: Any) -> Any:
        self._note("look", path)
        return original(path, **options)

    def list(self, original: Function, path: Any = None) -> Any:
        self._note("list", "." if path is None else path)
        if place := direct_place(_LISTERS):
            self._probe.meet("listing", place)
        return original(path)


def _version(path: str) -> str | None:
    """Of the real file, to tell whether something else changed it between two runs."""
    try:
        status = posix.stat(path)
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns}"


def _patch(name: str, around: Function, module: ModuleType) -> None:
    wrap(module, name, around)


def _meet(
    probe: Probe, what: str, go_betweens: tuple[str, ...], original: Function, /, *args: Any, **options: Any
) -> Any:
    if place := direct_place(go_betweens):
        probe.meet(what, place)
    return original(*args, **options)


def _meet_network(probe: Probe, original: Function, connection: Any) -> Any:
    probe.meet("network", *caller())
    return original(connection)
