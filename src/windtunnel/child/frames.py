"""Whose code a stack frame runs: ours, a library's or the user's."""

import functools
import os
import sysconfig
from types import CodeType

from ..core.trace.shared import Frame

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MODULE_PLUMBING = os.path.join("torch", "nn", "modules", "module.py")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.cache
def is_users(file: str) -> bool:
    """Whether the file is the user's own: not ours, not installed, not Python's and not generated."""
    if is_ours(file) or file.startswith(("<", _STANDARD_LIBRARY)):
        return False
    return _INSTALL_FOLDERS.isdisjoint(file.split(os.sep))


def link_frames(lines: list[tuple[CodeType, int]], caller: Frame | None = None) -> Frame | None:
    """A stack from its lines, outermost first, without our frames and those that only call a module."""
    for code, line in lines:
        file = code.co_filename
        if not is_ours(file) and not file.endswith(_MODULE_PLUMBING):
            caller = Frame(file, line, code.co_name, is_users(file), caller)
    return caller
