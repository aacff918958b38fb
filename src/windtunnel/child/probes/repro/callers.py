"""Which line of the user's led here."""

import functools
import linecache
import os
import re
import sys
import traceback
from types import FrameType, TracebackType
from typing import Literal, NamedTuple

from ...frames import is_ours, is_users, main_module

Place = tuple[str | None, int | None]
NOWHERE: Place = (None, None)

# These only pass a request on, so a call through them counts as the user's own.
_GO_BETWEENS = ("/random.py", "/secrets.py", "/uuid.py")
_LAUNCHERS = ("torch", "accelerate", "deepspeed")
_adopted: list[str] = []


class Caller(NamedTuple):
    place: Place
    through: Literal["nothing", "library", "import"]
    """What lies between the user's line and the call."""


def adopt_framework() -> None:
    """Count the package that `-m` or a console script runs as the user's, though it be installed."""
    module = main_module()
    if module is None and not is_users(os.path.abspath(sys.argv[0])):
        imported = re.search(r"^from (\w+)", "".join(linecache.getlines(sys.argv[0])), re.M)
        module = imported[1] if imported else None
    if module and (package := module.partition(".")[0]) not in _LAUNCHERS:
        _adopted.append(f"-packages{os.sep}{package}{os.sep}")


@functools.cache
def is_script(file: str) -> bool:
    return is_users(file) or (any(folder in file for folder in _adopted) and not is_ours(file))


def user_place() -> Place:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_script(file := frame.f_code.co_filename):
            return file, frame.f_lineno
        frame = frame.f_back
    return NOWHERE


def caller() -> Caller:
    through: Literal["nothing", "library", "import"] = "nothing"
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if is_script(file):
            return Caller((file, line), through)
        if file.startswith("<frozen importlib"):
            through = "import"
        elif through == "nothing" and not is_ours(file) and not file.endswith(_GO_BETWEENS):
            through = "library"
    return Caller(NOWHERE, "import" if through == "import" else "library")


def direct_place(go_betweens: tuple[str, ...] = _GO_BETWEENS) -> Place | None:
    """The user's line, if it made this call itself. Quicker than `caller` where a library did."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_script(file := frame.f_code.co_filename):
            return file, frame.f_lineno
        if not is_ours(file) and not file.endswith(go_betweens):
            break
        frame = frame.f_back
    return None


def place_of_failure(trace: TracebackType | None) -> Place:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace)]
    return next((place for place in reversed(places) if is_script(place[0])), NOWHERE)
