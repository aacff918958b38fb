"""What to run: any command, as it would be typed on the machine with the GPU."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.core.notebook import read_cells
from windtunnel.core.scratch import is_python
from windtunnel.core.world import LAUNCHER_MODULES

SLURM_PROGRAMS = ("sbatch", "srun", "scontrol")
MPI_PROGRAMS = ("mpirun", "mpiexec")
_TORCHRUN = "torch.distributed.run"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>$`*~\n]")
_SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch")
_DATA_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".csv")
_HEAD_BYTES = 1 << 14


@dataclass(frozen=True)
class Job:
    """The command `VARIABLES RUNNER SCRIPT ARGUMENTS`, where `-m MODULE` may stand for the script, or nothing."""

    script: Path | None
    """A Python script, a notebook or a shell script."""
    module: str | None
    arguments: tuple[str, ...]
    runner: tuple[str, ...] = ()
    """Such as `python -u`, `bash` or `make`. Empty is the chosen Python."""
    variables: tuple[str, ...] = ()
    """Each is NAME=VALUE."""

    @property
    def is_python(self) -> bool:
        """Whether the command's own process is the chosen Python."""
        return not self.runner or is_python(self.runner[0])

    @property
    def is_notebook(self) -> bool:
        return self.script is not None and self.script.suffix.lower() == ".ipynb"

    @property
    def can_be_rank(self) -> bool:
        """Whether it is what torchrun would be given. Any other command starts its ranks itself."""
        return self.is_python and not self.is_notebook and self.module not in LAUNCHER_MODULES

    @property
    def target_words(self) -> tuple[str, ...]:
        """What names it on a command line, before its arguments."""
        if self.module == _TORCHRUN and not self.runner:
            return ("torchrun",)
        return *self.runner, *self._target

    @property
    def shared_runner(self) -> list[str]:
        """The runner, where `python train.py` and `train.py` count as the same command."""
        return [] if self.runner in (("python",), ("python3",)) else list(self.runner)

    @property
    def words(self) -> list[str]:
        """As they follow a command's options."""
        return [*self.variables, *self.target_words, *self.arguments]

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, _, value in (word.partition("=") for word in self.variables)}

    def command(self, python: Path) -> list[str]:
        """What to execute."""
        runner = (str(python), *self.runner[1:]) if self.is_python else self.runner
        notebook = ("-m", "_windtunnel.child.notebook") if self.is_notebook else ()
        return [*runner, *notebook, *self._target, *self.arguments]

    @property
    def _target(self) -> tuple[str, ...]:
        if self.module:
            return "-m", self.module
        return (str(self.script),) if self.script else ()


def make_job(words: Sequence[str] | None, module: str | bool | None = None) -> Job:
    """The job of a command line. With `module`, that of `python -m MODULE WORDS`, or of `python -m WORDS` if True."""
    words = list(words or ())
    try:
        os.getcwd()
    except FileNotFoundError:
        raise InputError("The working folder has been deleted. Change to one that exists.") from None
    if module is True and words:
        module, words = words[0], words[1:]
    if isinstance(module, str):
        return _module_job(module, words)
    words = _unquote(words)
    count = next((n for n, word in enumerate(words) if not _is_assignment(word)), len(words))
    if not "".join(words[count : count + 1]):
        raise InputError("Name the script or the command to run, such as train.py, or a module with -m.")
    return replace(_job_of(words[count], words[count + 1 :]), variables=tuple(words[:count]))


def _is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.fullmatch(word)) and not os.path.isfile(word)


def _unquote(words: list[str]) -> list[str]:
    """A whole line that was pasted between quotes."""
    if len(words) != 1 or len(words[0].split()) < 2 or os.path.exists(words[0]):
        return words
    line = re.sub(r"\\[ \t]*\r?\n", " ", words[0]).strip()
    if _SHELL_SYNTAX.search(line):
        return ["bash", "-c", line]
    try:
        split = shlex.split(line)
    except ValueError as error:
        raise InputError(f"The command cannot be split into words: {str(error).lower()}.") from None
    is_lost_script = line.endswith(".py") and not os.path.exists(split[-1]) and not shutil.which(split[0])
    return words if is_lost_script else split


def _job_of(first: str, rest: list[str]) -> Job:
    if is_python(first):
        return _python_job(first, rest)
    if first == "-m":
        return _module_job("".join(rest[:1]), rest[1:])
    if first == "torchrun":
        return Job(None, _TORCHRUN, tuple(rest))
    names_file = bool(rest) and not rest[0].startswith("-") and (os.path.exists(rest[0]) or not shutil.which(rest[0]))
    if first in (*_SHELLS, "sbatch") and names_file:
        return Job(_checked_shell_script(Path(rest[0])), None, tuple(rest[1:]), (first,))
    is_name = os.sep not in first and Path(first).suffix.lower() not in (".py", ".ipynb", *_DATA_SUFFIXES)
    if is_name and not os.path.isfile(first) and (shutil.which(first) or not os.path.isdir(first)):
        return Job(None, None, tuple(rest), (first,))  # Looked for once it is known which environment runs it.
    return _file_job(Path(first), tuple(rest))


def _python_job(python: str, words: list[str]) -> Job:
    """Python's own options come first."""
    count = 0
    while count < len(words) and re.fullmatch(r"-[^cm]+", words[count]) and words[count] != "--":
        count += 2 if words[count] in ("-W", "-X") else 1
    runner, rest = (python, *words[:count]), words[count:]
    if not rest:
        raise InputError(f"Name the script after {python}, such as train.py, or a module with -m.")
    if named := re.fullmatch(r"(-[bBdEiIOPqsSuvx]*)m(.*)", rest[0]):
        rest = [named[2], *rest[1:]] if named[2] else rest[1:]
        flags = (named[1],) if named[1] != "-" else ()
        return replace(_module_job("".join(rest[:1]), rest[1:]), runner=(*runner, *flags))
    if rest[0].startswith("-") or os.path.isfile(Path(rest[0], "__main__.py")):
        return Job(None, None, tuple(rest), runner)
    return Job(_checked_python(Path(rest[0])), None, tuple(rest[1:]), runner)


def _module_job(module: str, arguments: list[str]) -> Job:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", module) or (module.endswith(".py") and os.path.isfile(module)):
        raise InputError(f"-m takes a module name such as package.train, not {module!r}. A file needs no -m.")
    return Job(None, module, tuple(arguments))


def _file_job(file: Path, arguments: tuple[str, ...]) -> Job:
    """By what the file is, whether or not it may be executed."""
    head, suffix = _read_head(file), file.suffix.lower()
    interpreter = _shebang(head)
    if suffix not in (".py", ".ipynb"):
        if re.search(rb"^#SBATCH", head, re.M):
            return Job(_checked_shell_script(file), None, arguments, ("sbatch",))
        if suffix in _SHELL_SUFFIXES or any(os.path.basename(word) in _SHELLS for word in interpreter[:2]):
            return Job(_checked_shell_script(file), None, arguments, interpreter or ("bash",))
        is_installed = bool(interpreter) and os.path.dirname(interpreter[0]) == os.path.dirname(os.path.abspath(file))
        is_foreign = not any(map(is_python, interpreter)) if interpreter else b"\0" in head
        if os.access(file, os.X_OK) and (is_installed or is_foreign) and not suffix:
            return Job(None, None, arguments, (os.path.join(".", file),))
    return Job(_checked_python(file), None, arguments)


def python_of(program: str) -> str | None:
    """The interpreter that a console script was installed for. None for any other program."""
    try:
        words = _shebang(_read_head(Path(program)))
    except InputError:
        return None
    return next((word for word in words[:2] if is_python(word)), None)


def _shebang(head: bytes) -> tuple[str, ...]:
    return tuple(map(os.fsdecode, head[2:].partition(b"\n")[0].split())) if head.startswith(b"#!") else ()


def _read_head(file: Path) -> bytes:
    if os.path.isdir(file):
        raise InputError(f"{file} is a folder. Name the script in it, or run a package with -m.")
    if os.path.exists(file) and not os.path.isfile(file):
        raise InputError(f"{file} is a pipe or a device, and a script may be run several times. Save it as a file.")
    try:
        with file.open("rb") as opened:
            return opened.read(_HEAD_BYTES)
    except FileNotFoundError:
        raise InputError(f"There is no script {file}. Check its path from {os.getcwd()}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _checked_shell_script(file: Path) -> Path:
    if b"\r\n" in _read_head(file):
        raise InputError(f"{file} has Windows line ends, which a shell cannot run. Save it with Unix line ends.")
    return file


def _checked_python(file: Path) -> Path:
    head, suffix = _read_head(file), file.suffix.lower()
    if suffix == ".ipynb":
        read_cells(os.path.abspath(file))
    elif suffix in (".bat", ".ps1", *_SHELL_SUFFIXES):
        raise InputError(f"{file} is a shell's script, and not Python's. Name the command that it runs.")
    elif head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"{file} is saved as UTF-16, which Python cannot run. Save it as UTF-8.")
    elif suffix in _DATA_SUFFIXES or b"\0" in head[:1024]:
        raise InputError(f"{file} is not Python source. Name the training script first, then its arguments.")
    return file
