"""From the lines of a log to the known phrases in it, in one pass and bounded memory."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from windtunnel.core.units.text import strip_escapes
from windtunnel.diagnose.oom.wordings import LOOK_AHEAD, LOOK_BEHIND, Wording, all_wordings

_BLOCK_CHARACTERS = 1 << 17

_FRAME = re.compile(
    r"""File\ (?:\\?"(?P<quoted>[^"\n]{1,1000}?)\\?",\ line\ |(?P<bare>\S{1,1000}\.py):)   # Python's, and IPython's
        (?P<line>[0-9]{1,9})(?:,\ in\ (?P<function>[\w.<>]{1,100}))?
    | Traceback\ \(most\ recent\ call\ last\)""",
    re.VERBOSE,
)
_AS_SPACE = ("\\n", "\\r", "\\t", "&nbsp;", "<br>", "\u2502", "\u2503", "\u200b")
# What a prefix holds matters only where a phrase is wrapped around it. Anything else there is passed over anyway.
_PREFIX = re.compile(
    r"""\n(?:[ \t]{0,200}(?:
        [>|#]|&gt;                                              # quoting
        |\[(?![0-9,]{2,100}\])[^\]\n]{1,80}\]:?                 # [rank0]: and [engine.py:160], but not a shape
        |\([^()\n]{0,60}pid=[^()\n]{1,60}\)                     # Ray and vLLM
        |[0-9]{2,4}[-/][0-9]{2}(?:[-/][0-9]{2})?[ t][0-9:.,]{8,20}z?:?
        |[0-9]{2}:[0-9]{2}:[0-9.,]{2,12}
        |[iwef][0-9]{4}\ [^\]\n]{1,100}\.py:[0-9]{1,6}\]       # absl
        |[0-9]{1,4}:(?=\ )                                      # srun's task number
        |(?:error|warning|info|debug|critical|stderr)(?:(?=\ [^a-z])|:)
        |e\ {3}                                                 # pytest
        |[\w.-]{1,40}\ {1,20}\|                                 # docker compose
    )){1,8}""",
    re.VERBOSE,
)
_BETWEEN_DIGITS = re.compile(r"\s(?<=[0-9]\s)\s*(?=[0-9])")


class Clue(NamedTuple):
    position: int
    """Counted in characters other than white space."""
    wording: Wording
    values: dict[str, Any]


class Frame(NamedTuple):
    """A line of a Python traceback, or with no file its heading."""

    position: int
    file: str | None
    line: int
    function: str


def find_clues(lines: Iterable[str]) -> Iterator[Clue | Frame]:
    window = _Window()
    for block in _blocks(lines):
        text = strip_escapes(block)
        start = 0
        for frame in _FRAME.finditer(text):
            yield from window.advance(_squash(text[start : frame.start()]), to_the_end=True)
            file, function = frame["quoted"] or frame["bare"], frame["function"] or ""
            yield Frame(window.position, file, int(frame["line"] or 0), function)
            start = frame.end()
        yield from window.advance(_squash(text[start:]), to_the_end=False)
    yield from window.advance("", to_the_end=True)


class _Window:
    """The end of the text so far, kept because a phrase may go on in the next block."""

    def __init__(self) -> None:
        self.position = 0
        self._text = ""
        self._unread = 0

    def advance(self, more: str, *, to_the_end: bool) -> list[Clue]:
        joint = "\n" if self._text[-1:].isdigit() and more[:1].isdigit() else ""
        text = self._text + joint + more
        start = len(self._text) - self._unread
        stop = len(text) if to_the_end else max(len(text) - LOOK_AHEAD, start)
        clues = [
            Clue(self.position + at - start, wording, values)
            for wording in all_wordings()
            if wording.anchor in text
            for at, values in wording.find(text, start, stop)
        ]
        self.position += stop - start
        self._text, self._unread = text[max(stop - LOOK_BEHIND, 0) :], len(text) - stop
        return sorted(clues, key=lambda clue: clue.position)


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    block, size = [""], 0
    for line in lines:
        block.append(line)
        size += len(line) + 1
        if size >= _BLOCK_CHARACTERS:
            yield "\n".join(block)
            block, size = [""], 0
    yield "\n".join(block)


def _squash(text: str) -> str:
    """Lower case, without prefixes, and without white space except where it parts two digits."""
    text = text.lower()
    for mark in _AS_SPACE:
        text = text.replace(mark, " ")
    text = _BETWEEN_DIGITS.sub(_hold_gap, _PREFIX.sub("\n", text))
    return "".join(text.split()).replace("\0", "\n").replace("\1", " ")


def _hold_gap(gap: re.Match[str]) -> str:
    return "\0" if "\n" in gap[0] else "\1"
