"""The phrases that out-of-memory reports are made of, from `data/wordings.csv`.

A phrase is matched against text with no white space or capitals, so it survives any wrapping. In a phrase,
`{name}` is a size, `{name:kind}` is another kind of value, and `...` is room for a line's prefix.
"""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.core.units.numbers import GIB, parse_number

LOOK_BEHIND = 48
LOOK_AHEAD = 240

DTYPE_BYTES = {
    **dict.fromkeys(("complex128",), 16),
    **dict.fromkeys(("double", "int64", "uint64", "complex64"), 8),
    **dict.fromkeys(("float", "int32", "uint32"), 4),
    **dict.fromkeys(("half", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
}

# A line break between two digits is kept in the text, since it may be a wrap or may end the number.
_SIZE = r"[0-9][0-9.,\n]{0,24}(?:[kmgtpe](?:i?b)?|bytes|b)"
_EMPHASIS = r"[*`]{0,3}"
# A size that opens the text may have lost its first digits, so something must stand before it.
_BOUNDARY = r"(?:[^0-9.,]|[^0-9][.,])"
_PLACEHOLDER = re.compile(r"(\{\w+(?::\w+)?\}|\.\.\.)")


def _read_size(text: str) -> int:
    """All these programs count in powers of 1024, whether they write MiB, MB or M."""
    digits = text.rstrip("bytesikmgp")
    unit = "bkmgtpe".index(text[len(digits)])
    digits = digits.replace("\n", "")
    return round((parse_number(digits) if "," in digits else float(digits)) * (1 << 10 * unit))


_KINDS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "size": (_SIZE, _read_size),
    "gib": (r"[0-9]{1,4}(?:\.[0-9]{1,4})?", lambda text: round(float(text) * GIB)),
    "int": (r"[0-9]{1,20}", int),
    "path": (r"\S{0,160}?", str),
    "word": (r"\w{1,40}", str),
    "allocator": (r"gpu_[0-9]{1,3}_bfc|\w{0,8}?cpu|\w{0,8}?host_bfc", str),
    "name": (r"[a-z0-9 ._-]{1,60}", str),
    "shape": (r"[0-9,]{0,100}", lambda text: tuple(int(length) for length in text.split(",") if length)),
    "dtype": ("|".join(DTYPE_BYTES), str),
    # The pool as 100 cells: `*` is in use, `x` is in use but wasted, and `_` is free.
    "bar": (r"[*x_]{100}", lambda text: 1 - text.count("_") / 100),
}


@dataclass(frozen=True)
class Wording:
    family: str
    """`pytorch`, `pool` (TensorFlow, XLA), `driver` or `other` for a failure; `device` or `log` for its setting."""
    role: str
    """`opens` starts a failure, `names` shows that there is one, and `adds` only gives detail."""
    tags: frozenset[str]
    anchor: str
    """The first literal text, which is found without a regular expression."""
    before: re.Pattern[str] | None
    after: re.Pattern[str]
    readers: dict[str, Callable[[str], Any]]

    def find(self, text: str, start: int, stop: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """The place and values of each occurrence whose anchor begins in this range."""
        while 0 <= (at := text.find(self.anchor, start)) < stop:
            start = at + len(self.anchor)
            if (values := self._values(text, at, start)) is not None:
                yield at, values

    def _values(self, text: str, start: int, end: int) -> dict[str, Any] | None:
        after = self.after.match(text, end, start + LOOK_AHEAD)
        before = self.before.search(text, max(start - LOOK_BEHIND, 0), start) if after and self.before else after
        if not (before and after):
            return None
        groups = before.groupdict() | after.groupdict()
        try:
            return {name: read(groups[name]) for name, read in self.readers.items()}
        except (ValueError, InputError):
            return None


@cache
def all_wordings() -> tuple[Wording, ...]:
    with (Path(__file__).parent / "data" / "wordings.csv").open(encoding="utf-8", newline="") as file:
        return tuple(_compile(row) for row in csv.DictReader(file))


def _compile(row: dict[str, str]) -> Wording:
    pieces = [piece for piece in _PLACEHOLDER.split("".join(row["phrase"].lower().split())) if piece]
    readers: dict[str, Callable[[str], Any]] = {}

    def pattern(piece: str) -> str:
        if piece == "...":
            return r"[\s\S]{0,60}?"
        if not _PLACEHOLDER.fullmatch(piece):
            return re.escape(piece)
        name, _, kind = piece[1:-1].partition(":")
        shape, read = _KINDS[kind or "size"]
        if name != "_":
            readers[name] = read
        return f"(?P<{name}>{shape})" if kind else f"{_EMPHASIS}(?P<{name}>{shape}){_EMPHASIS}"

    before = re.compile(rf"{_BOUNDARY}{pattern(pieces.pop(0))}\Z") if pieces[0].startswith("{") else None
    after = re.compile("".join(map(pattern, pieces[1:])))
    return Wording(row["family"], row["role"], frozenset(row["tags"].split()), pieces[0], before, after, readers)
