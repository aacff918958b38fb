"""The programs that stand first on a command's PATH. They run in our own Python, with the standard library alone.

Most are links for Python and its console scripts, and only put our bootstrap back before they run the real one. The
others play the machine that is to be rented.
"""

import os
import signal
import sys
from typing import NoReturn

from ...core.scratch import POWER_PROGRAMS, Scratch

_SEEN_VARIABLE = "WINDTUNNEL_SHIM"
_NOT_FOUND = 127
_SUDO_OPTIONS_WITH_VALUE = ("-u", "-g", "-p", "-C", "-D", "-T", "--user", "--group", "--prompt")


def main(path: str, *arguments: str) -> None:
    scratch, name = Scratch(os.path.dirname(os.path.dirname(path))), os.path.basename(path)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if name == "nvidia-smi":
        from .nvidia_smi import nvidia_smi

        nvidia_smi(scratch, list(arguments))
    elif name in ("sbatch", "srun", "scontrol", "mpirun", "mpiexec"):
        from . import slurm

        slurm.main(scratch, name, list(arguments))
    elif name in POWER_PROGRAMS:
        _hold_back(scratch, name)
    elif name == "sudo":
        _run_without_privileges(scratch, list(arguments))
    elif name not in ("module", "ml"):  # The environment is the one that the rehearsal was started in.
        _run_the_real_one(scratch, name, arguments)


def _hold_back(scratch: Scratch, name: str) -> None:
    from ..sandbox.parent import Parent

    Parent(scratch).note(held_back={"kind": "program", "action": name, "target": ""})


def _run_without_privileges(scratch: Scratch, words: list[str]) -> None:
    """The real sudo cannot work in the sandbox, and where it can it would lead out of it."""
    while words and (words[0].startswith("-") or "=" in words[0]):
        name, _, value = (word := words.pop(0)).partition("=")
        if word in _SUDO_OPTIONS_WITH_VALUE:
            del words[:1]
        elif not word.startswith("-"):
            os.environ[name] = value
    if words and os.path.basename(words[0]) in POWER_PROGRAMS:
        _hold_back(scratch, os.path.basename(words[0]))
    elif words:
        from ..sandbox.confine import refusal_of

        try:
            if reason := refusal_of(scratch, words):
                sys.exit(f"sudo: {reason}.")
            os.execvp(words[0], words)
        except OSError as error:
            sys.exit(f"sudo: {words[0]}: {error.strerror}")


def _run_the_real_one(scratch: Scratch, name: str, arguments: tuple[str, ...]) -> NoReturn:
    paths = (os.path.join(folder, name) for folder in dict.fromkeys(os.get_exec_path()) if folder != scratch.bin)
    found = [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]
    # A version manager's own shim may look the name up again, and find us. Then the next one is meant.
    mark, _, count = os.environ.get(_SEEN_VARIABLE, "").rpartition(" ")
    passed = int(count) if mark == f"{os.getpid()} {name}" else 0
    if not found:
        print(f"{name}: command not found", file=sys.stderr)
        sys.exit(_NOT_FOUND)
    seen = {_SEEN_VARIABLE: f"{os.getpid()} {name} {passed + 1}"}
    words, environment = scratch.attached([found[min(passed, len(found) - 1)], *arguments], os.environ | seen)
    os.execve(words[0], words, environment)
