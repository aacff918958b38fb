"""Whose code a stack frame runs: ours, a library's or the user's."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType

from ..core.paths import is_installed
from ..core.trace.shared import Frame

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_CONSOLE_SCRIPTS = sysconfig.get_path("scripts") + os.sep
# Python takes `__file__` away once the script has returned.
_SCRIPT = os.path.abspath(sys.argv[0])
# Python has imported it through a link in the scratch folder.
_ENTRY = os.path.join(os.sep, "site", "sitecustomize.py")
_MODULE_PLUMBING = os.path.join("torch", "nn", "modules", "module.py")


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.cache
def is_users(file: str) -> bool:
    """Whether the file is the user's own: not ours, not installed, not Python's and not generated."""
    if is_ours(file) or file.endswith(_ENTRY) or file.startswith(("<", _STANDARD_LIBRARY, _CONSOLE_SCRIPTS)):
        return False
    return not is_installed(file)


def main_module() -> str | None:
    """What `python -m` runs in this process. For start-up, when `sys.argv` does not yet name it."""
    name = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else None
    return name and (name.partition("m")[2] if name.startswith("-") else name)


def users_sources() -> Iterator[tuple[str, list[str]]]:
    """The path and lines of the script or notebook, and then of each module of the user's that is loaded."""
    main, *others = (
        getattr(each, "__dict__", {}).get("__file__") for each in (sys.modules["__main__"], *list(sys.modules.values()))
    )
    files = [
        main or _SCRIPT,
        *(file for file in others if isinstance(file, str) and os.path.isabs(file) and is_users(file)),
    ]
    for file in dict.fromkeys(files):
        if file.endswith((".py", ".ipynb")):
            yield file, linecache.getlines(file)


def link_frames(lines: list[tuple[CodeType, int]], caller: Frame | None = None) -> Frame | None:
    """A stack from its lines, outermost first, without our frames and those that only call a module."""
    for code, line in lines:
        file = code.co_filename
        if not is_ours(file) and not file.endswith(_MODULE_PLUMBING):
            caller = Frame(file, line, code.co_name, is_users(file), caller)
    return caller
