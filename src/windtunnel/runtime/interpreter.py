"""Which Python runs the script."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from windtunnel.core.errors import InputError
from windtunnel.core.results.run import Environment

_OLDEST_PYTHON = "3.10"
_ANSWER_SECONDS = 60
_INSIDE_A_FOLDER = ("bin/python", "python", "bin/python3", "Scripts/python.exe", "python.exe")
_MARK = "windtunnel:"
# Reads torch's version file, since importing torch takes seconds. Any Python, however old, must get through it.
_QUESTION = f"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os, re
torch = None
try:
    from importlib.util import find_spec
    with open(os.path.join(os.path.dirname(find_spec("torch").origin), "version.py")) as file:
        torch = re.search(r"^__version__\\b.*?=\\s*['\\"](.+?)['\\"]", file.read(), re.M).group(1)
except Exception:
    pass
print("\\n{_MARK}" + json.dumps([sys.executable, "%d.%d.%d" % sys.version_info[:3], torch]))
"""


@dataclass(frozen=True)
class Interpreter:
    path: Path
    python_version: str
    torch_version: str | None

    def has_torch(self, oldest: str) -> bool:
        """A nightly or a vendor's build (2.13.0a0+git...) counts as its release, and an unreadable version as new."""
        if self.torch_version is None:
            return False
        try:
            return Version(Version(self.torch_version.partition("+")[0]).base_version) >= Version(oldest)
        except InvalidVersion:
            return True

    def as_environment(self) -> Environment:
        """How a report names it."""
        return Environment(python=str(self.path), python_version=self.python_version, torch_version=self.torch_version)


def check_system() -> None:
    if sys.platform == "win32":
        raise InputError("This command runs a script, which needs Linux or macOS. On Windows, run it inside WSL.")
    if sys.platform == "linux" and not os.path.exists("/proc/meminfo"):
        raise InputError("This command runs a script, and needs /proc to watch its memory. Mount that first.")


def choose_interpreter(explicit: Path | None) -> Interpreter:
    """The one asked for, else the `python` on the PATH, else ours where that one has no torch."""
    return _ask(_locate(explicit)) if explicit else _default()


def find_interpreter(explicit: Path | None, *, oldest_torch: str) -> Interpreter:
    """As `choose_interpreter`, where it can run a script: it is new enough, and has torch."""
    check_system()
    interpreter = choose_interpreter(explicit)
    if Version(interpreter.python_version) < Version(_OLDEST_PYTHON):
        raise InputError(
            f"{interpreter.path} is Python {interpreter.python_version}, and {_OLDEST_PYTHON} or newer is needed. "
            f"Install torch>={oldest_torch} for a newer Python, and name that with --python."
        )
    if not interpreter.has_torch(oldest_torch):
        has = f"torch {interpreter.torch_version}" if interpreter.torch_version else "no torch"
        raise InputError(
            f"{interpreter.path} has {has}, and this needs torch {oldest_torch} or newer. Install it with "
            f"`{shlex.quote(str(interpreter.path))} -m pip install 'torch>={oldest_torch}'`, "
            "or name your training environment with --python."
        )
    return interpreter


def _default() -> Interpreter:
    found = shutil.which("python") or shutil.which("python3")
    try:
        theirs = _ask(Path(found)) if found else None
    except InputError:  # Such as a pyenv shim with nothing behind it.
        theirs = None
    if theirs and theirs.torch_version:
        return theirs
    ours = _ask(Path(sys.executable))
    return ours if ours.torch_version or theirs is None else theirs


def _locate(given: Path) -> Path:
    path = Path(os.path.expanduser(given))
    for candidate in (path, *(path / name for name in _INSIDE_A_FOLDER)):
        if os.path.isfile(candidate):
            return candidate.absolute()  # Not resolved: a virtual environment's python is a link out of it.
    if found := shutil.which(str(given)):
        return Path(found)
    raise InputError(f"There is no Python at {given}. Give --python an interpreter or an environment's folder.")


def _ask(path: Path) -> Interpreter:
    try:
        output = subprocess.run(
            [path, "-c", _QUESTION], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
        ).stdout.decode(errors="replace")
        executable, python, torch = json.loads(output.rpartition(_MARK)[2].partition("\n")[0])
        return Interpreter(Path(executable or path), python, torch)
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired):
        raise InputError(f"{path} does not run as a Python interpreter. Name a working one with --python.") from None
