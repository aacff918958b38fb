"""Where the user's own source speaks of evaluating or saving."""

import contextlib
import os
import re
import sys
from pathlib import Path

from ...core.trace.notes import LaterPart
from ...core.trace.shared import Frame
from ..frames import is_users

_MENTION = re.compile(
    rb"(?P<evaluation>\.eval\(\)|\.train\(False\)|\.evaluate\(|\.validate\()"
    rb"|(?P<saving>torch\.save\(|\bsave_(?:pretrained|file|model|checkpoint|state)\()"
)


def find_mentions(passed: set[tuple[str, int]]) -> dict[LaterPart, Frame]:
    """The first line for each that is not among `passed`, the script's own before those of its modules."""
    found: dict[LaterPart, Frame] = {}
    for file in _users_files():
        with contextlib.suppress(OSError):
            for number, line in enumerate(Path(file).read_bytes().splitlines(), 1):
                if (match := _MENTION.search(line.partition(b"#")[0])) and (file, number) not in passed:
                    found.setdefault(
                        "evaluation" if match["evaluation"] else "saving", Frame(file, number, "", True, None)
                    )
    return found


def _users_files() -> list[str]:
    main, *others = (
        getattr(each, "__dict__", {}).get("__file__") for each in (sys.modules["__main__"], *list(sys.modules.values()))
    )
    files = [main, *(file for file in others if isinstance(file, str) and os.path.isabs(file) and is_users(file))]
    return [file for file in dict.fromkeys(files) if isinstance(file, str) and file.endswith(".py")]
