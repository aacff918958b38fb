"""Where nothing can contain another program than Python, it is not started unless the user allows it."""

import contextlib
import errno
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from io import FileIO
from typing import Any

from ...core.scratch import Scratch, is_python
from ..patches import Function, wrap
from .parent import Parent

# They only report, and libraries run them as they are imported. The last is torch's own.
_HARMLESS = ("uname", "nproc", "lscpu", "which", "file", "sw_vers", "torch_shm_manager")
_HARMLESS_COMMANDS = re.compile(
    r"ldconfig -p|sysctl( -[an])?( [\w.]+)*|git (rev-parse|describe|status)\b.*|\S+ --version"
)
_SHELLS = ("sh", "bash")
_SHELL_SYNTAX = re.compile(r"[;|&<>$`(){}\n]")
_CANNOT_RUN = 126


class ProgramGate:
    def __init__(self, scratch: Scratch, allowed: Sequence[str]) -> None:
        self._scratch, self._allowed = scratch, allowed

    def install(self) -> None:
        sys.addaudithook(self._audit)
        wrap(os, "system", self._system)

    def refusal(self, words: Sequence[str], environment: Mapping[str, str] | None = None) -> str | None:
        """Why the command is not started, if it is not. The parent is told."""
        name = os.path.basename(words[0])
        if name in (*self._allowed, *_HARMLESS) or _HARMLESS_COMMANDS.fullmatch(" ".join([name, *words[1:]])):
            return None
        if name in _SHELLS and list(words[1:2]) == ["-c"] and words[2:] and not _SHELL_SYNTAX.search(words[2]):
            with contextlib.suppress(ValueError, IndexError):
                return self.refusal(shlex.split(words[2]), environment)
        folders = [""] if "/" in words[0] else os.get_exec_path(environment)
        path = next(filter(os.path.isfile, (os.path.join(folder, words[0]) for folder in folders)), None)
        if path is None and "/" not in words[0]:
            return None  # It fails as it would without us.
        if is_python(name) or (path and (os.path.dirname(path) == self._scratch.bin or _is_python_script(path))):
            return None
        allow = f"--allow-program {name}"
        held = {"kind": "program", "action": name, "target": "", "has_failed": True, "allow": allow}
        Parent(self._scratch).note(held_back=held)
        return f"Nothing on this system can contain {name}, so it was not started. Give {allow} to run it for real"

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event in ("subprocess.Popen", "os.exec", "os.posix_spawn") and not isinstance(details[0], int):
            words = list(map(os.fsdecode, [details[0], *details[1][1:]]))
            if event != "subprocess.Popen" and not os.path.isfile(words[0]) and "/" in words[0]:
                return  # `execvp` tries each folder of PATH.
            if reason := self.refusal(words, details[-1]):
                raise PermissionError(errno.EACCES, reason)

    def _system(self, original: Function, command: Any) -> Any:
        if reason := self.refusal(["sh", "-c", os.fsdecode(command)]):
            print(f"windtunnel: {reason}.", file=sys.stderr)
            return _CANNOT_RUN << 8
        return original(command)


def _is_python_script(path: str) -> bool:
    """A console script names its Python in the first line, or in the second where that path is long."""
    with contextlib.suppress(OSError), FileIO(path) as file:
        return bool(re.match(rb"#!(/bin/sh\n'''exec' )?[^\n]*python", file.read(1024)))
    return False
