"""Files that the user asks for."""

import contextlib
import os
from pathlib import Path

from windtunnel.core.errors import InputError


def check_output_path(option: str, path: Path, *suffixes: str) -> None:
    """Before the work, so that none is wasted. The suffix keeps a forgotten name from overwriting a script."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} takes a file name that ends in {suffixes[0]}, not {str(path)!r}.")
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise InputError(f"{option} cannot write {path}. Name a file in a folder that exists and may be written.")


def write_whole(option: str, path: Path, content: bytes) -> None:
    """A full disk or a kill leaves the earlier file as it was."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{option} cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
