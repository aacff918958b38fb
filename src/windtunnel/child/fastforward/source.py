"""Where the user's own source speaks of evaluating or saving."""

import re

from ...core.trace.notes import LaterPart
from ...core.trace.shared import Frame
from ..frames import users_sources

_MENTION = re.compile(
    r"(?P<evaluation>\.eval\(\)|\.train\(False\)|\.evaluate\(|\.validate\()"
    r"|(?P<saving>torch\.save\(|\bsave_(?:pretrained|file|model|checkpoint|state)\()"
)


def find_mentions(passed: set[tuple[str, int]]) -> dict[LaterPart, Frame]:
    """The first line for each that is not among `passed`, the script's own before those of its modules."""
    found: dict[LaterPart, Frame] = {}
    for file, lines in users_sources():
        for number, line in enumerate(lines, 1):
            if (match := _MENTION.search(line.partition("#")[0])) and (file, number) not in passed:
                found.setdefault("evaluation" if match["evaluation"] else "saving", Frame(file, number, "", True, None))
    return found
