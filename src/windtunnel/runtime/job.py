"""What to run: a script or a module, with its arguments."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from windtunnel.core.errors import InputError

_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "srun", "sbatch", "mpirun", "uv", "bash", "sh")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".bat", ".ps1")
_DATA_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".csv")


@dataclass(frozen=True)
class Job:
    script: Path | None
    module: str | None
    arguments: tuple[str, ...]

    @property
    def target_words(self) -> tuple[str, ...]:
        """What names it on a command line, before its arguments."""
        return ("-m", self.module) if self.module else (str(self.script),)

    @property
    def words(self) -> list[str]:
        """As they follow `python`, or a command's options."""
        return [*([str(self.script)] if self.script else ["-m", str(self.module)]), *self.arguments]


def make_job(words: Sequence[str] | None, module: str | bool | None) -> Job:
    """The job that `python WORDS` would run, or `python -m MODULE WORDS`, or `python -m WORDS` if `module` is True."""
    words = words or ()
    try:
        os.getcwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to one that exists.") from None
    if module is True and words:
        module, words = words[0], words[1:]
    if isinstance(module, str):
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) or (module.endswith(".py") and os.path.isfile(module)):
            raise InputError(f"-m takes a module name such as package.train, not {module!r}. A file needs no -m.")
        return Job(None, module, tuple(words))
    if not words or not words[0]:
        raise InputError("Name the script to run, such as train.py, or a module with -m.")
    script = Path(words[0])
    _check_script(script)
    return Job(script, None, tuple(words[1:]))


def _check_script(script: Path) -> None:
    if _PYTHON.fullmatch(script.name):
        raise InputError(f"Leave out {script} and name the script itself. --python chooses the interpreter.")
    if str(script) in _LAUNCHERS and not os.path.isfile(script):
        raise InputError(f"Leave out {script} and its options, and name the Python script itself.")
    if os.path.isdir(script):
        raise InputError(f"{script} is a folder. Name the script in it, or run a package with -m.")
    if os.path.exists(script) and not os.path.isfile(script):
        raise InputError(f"{script} is a pipe or a device, and a script may be run several times. Save it as a file.")
    try:
        with script.open("rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        raise InputError(f"There is no script {script}. Check its path from {os.getcwd()}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {script}: {error.strerror}.") from None
    if problem := _why_not_python(script, start):
        raise InputError(f"{script} {problem}")


def _why_not_python(script: Path, start: bytes) -> str | None:
    suffix = script.suffix.lower()
    if suffix == ".ipynb":
        return "is a notebook. Make a script of it first, with `jupyter nbconvert --to script`."
    if suffix in _SHELL_SUFFIXES or (suffix != ".py" and re.match(rb"#!.*\b(ba|z|da)?sh\b", start)):
        return "is a shell script. Name the Python script that it starts, with its arguments."
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is saved as UTF-16, which Python cannot run. Save it as UTF-8."
    if suffix in _DATA_SUFFIXES or b"\0" in start:
        return "is not Python source. Name the training script first, then its arguments."
    return None
