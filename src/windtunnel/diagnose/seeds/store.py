"""Which folder holds a study: the one that the same command began, unless the code has changed since."""

import contextlib
import errno
import itertools
import os
import re
import shlex
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from windtunnel.core.errors import InputError
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.seeds import STUDIES_FOLDER, STUDY_FILE, SavedStudy, read_study, saved_studies
from windtunnel.diagnose.seeds.records import RunFolder, sources, write_record
from windtunnel.diagnose.seeds.worker import GRACE_SECONDS

# The workers of a killed command hold the lock until their runs have stopped.
LOCK_WAIT_SECONDS = GRACE_SECONDS + 2.0


def choose_study(wanted: SavedStudy, named: Path | None, *, fresh: bool) -> tuple[Path, list[Finding]]:
    """The study's folder, which is made if need be, and what the user should know of the choice."""
    if named is not None:
        return _open_named(Path(os.path.abspath(named.expanduser())), wanted, fresh=fresh)
    passed_over = []
    for folder, saved in [] if fresh else saved_studies(Path.cwd()):
        if _command(saved) == _command(wanted):
            change = _change_since(folder, saved, wanted)
            if change is None:
                return folder, []
            shown = shlex.quote(os.path.relpath(folder))
            passed_over.append(
                Finding(
                    code="new-study",
                    severity="info",
                    message=f"This is a new study, because {change} since the runs in {shown}.",
                    fix=Fix(f"If that does not affect the result, --study {shown} keeps them."),
                )
            )
    return _make_numbered(wanted), passed_over[:1] or ([] if fresh else _unreadable(wanted)[:1])


def _unreadable(wanted: SavedStudy) -> list[Finding]:
    """Studies of this script that may have been of this command."""
    findings = []
    for file in sorted(Path(STUDIES_FOLDER).glob(f"{_name(wanted)}-*/{STUDY_FILE}")):
        try:
            read_study(file)
        except InputError as error:
            fix = Fix("Its runs are left as they are.")
            findings.append(
                Finding(code="new-study", severity="info", message=f"This is a new study. {error}", fix=fix)
            )
    return findings


def _open_named(folder: Path, wanted: SavedStudy, *, fresh: bool) -> tuple[Path, list[Finding]]:
    if not (folder / STUDY_FILE).exists():
        folder.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise InputError(f"{folder} holds other files. Give --study a new or empty folder.")
        return folder, []
    saved = read_study(folder)
    if fresh:
        raise InputError(f"{folder} holds a study already, and none is ever overwritten. Give --study a new folder.")
    _require_same_command(folder, saved, wanted)
    if change := _change_since(folder, saved, wanted):
        message = f"The study has runs of other code: {change} since they were made."
        fix = Fix("If that can affect the result, give --study a new folder.")
        return folder, [Finding(code="code-changed", severity="warning", message=message, fix=fix)]
    return folder, []


def _require_same_command(folder: Path, saved: SavedStudy, wanted: SavedStudy) -> None:
    if _command(saved) != _command(wanted):
        raise InputError(f"{folder} is a study of `{shlex.join(_command(saved))}`. Give --study a new folder.")


def _name(study: SavedStudy) -> str:
    return re.sub(r"[^\w.-]", "_", study.module or Path(study.script or study.runner[0]).stem)[:60].lstrip(".")


def _make_numbered(wanted: SavedStudy) -> Path:
    name, top = _name(wanted), Path.cwd() / STUDIES_FOLDER
    if not top.is_dir():
        top.mkdir(exist_ok=True)
        (top / ".gitignore").write_text("*\n")
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (top / f"{name}-{number}").mkdir()
            break
    return top / f"{name}-{number}"


def _command(study: SavedStudy) -> list[str]:
    script = [os.path.relpath(study.script)] if study.script else []
    words = [*study.variables, *study.runner, *(["-m", study.module] if study.module else script), *study.arguments]
    return ["--override-seeds", *words] if study.seeding == "override" else words


def _change_since(folder: Path, saved: SavedStudy, wanted: SavedStudy) -> str | None:
    ended = _ended_runs(folder)
    if ended and saved.torch_version != wanted.torch_version:
        return f"torch has changed from {saved.torch_version or 'none'} to {wanted.torch_version or 'none'}"
    if ended and os.path.dirname(saved.python) != os.path.dirname(wanted.python):
        return f"Python has changed from {saved.python} to {wanted.python}"
    for path, digest in sorted(sources({note for run in ended for note in run.notes()})):
        # Had a file that is gone mattered, the one that loaded it would have changed too.
        with contextlib.suppress(OSError):
            if str(zlib.crc32(Path(path).read_bytes())) != digest:
                return f"{os.path.relpath(path)} has changed"
    return None


def save_study(folder: Path, study: SavedStudy) -> None:
    if (folder / STUDY_FILE).exists():
        first = read_study(folder)
        _require_same_command(folder, first, study)  # Another command may have had the lock since we looked.
        if _ended_runs(folder):  # The interpreter stays that of the first runs, which a change is measured against.
            study = msgspec.structs.replace(study, python=first.python, torch_version=first.torch_version)
    write_record(folder / STUDY_FILE, study)


def _ended_runs(folder: Path) -> list[RunFolder]:
    return [run for run in map(RunFolder, folder.glob("*/seed-*")) if "." not in run.path.name and run.ending()]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int]:
    """The descriptor that holds the study for this command. The system lets go of it however its holders end."""
    import fcntl  # Windows has none, and must get as far as being told so.

    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    with (folder / ".lock").open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    break  # Some cluster file systems have no locks.
            if time.monotonic() > deadline:
                raise InputError(f"Another `windtunnel seeds` is working on {folder}. Wait for it, or stop it.")
            time.sleep(0.05)
        yield lock.fileno()
