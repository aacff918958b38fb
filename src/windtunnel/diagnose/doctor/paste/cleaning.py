"""A line without what terminals, loggers and Markdown put around it."""

import contextlib
import json
import re
import unicodedata

from windtunnel.core.units.text import LOG_PREFIX, strip_escapes

_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\u200b-\u200f\u2500-\u257f]|&nbsp;|</?(?:code|pre|details)\\s?/?>")
_ENTITIES = {"&gt;": ">", "&lt;": "<", "&quot;": '"', "\\_": "_", "\\[": "[", "\\]": "]", "\\|": "|", "**": ""}
_JSON_KEYS = ("log", "message", "msg", "exc_info")
_JSON_STRING = re.compile(r'\s{0,40}(?:"(?:text|stack|evalue|message)": ?)?(".*"),?')
_LINE_BREAK = re.compile(r"<br\s?/?>")
_FLATTENED_LABEL = re.compile(
    r" (?=OS:|GCC version|Python (?:version|platform)|Is CUDA|CUDA runtime|GPU "
    r"\d+:|Nvidia driver|cuDNN v|\[pip|\[conda)"
)
_MAX_PREFIXES = 12
_PREFIX = re.compile(
    rf"""\s*(?:
        >(?!>>\ )                                                   # a Markdown quote, but not Python's prompt
      | [-*]\ (?=\S) | `+                                           # a list item, code
      | (?:DEBUG|INFO|WARNING|WARN|ERROR)\b(?::[\w.]{{1,60}}:(?!/)|:|\ +\|)?
      | [\w.]{{1,60}}\ -\ (?=DEBUG|INFO|WARNING|ERROR)
      | (?!\[(?:pip3?\]|conda\]|uv\]|['"])){LOG_PREFIX}             # but not a package's line, or a list
    )""",
    re.VERBOSE,
)


def unwrap(line: str) -> list[str]:
    """The lines in a record of a JSON log, in a notebook's string, or in a report that a web page has flattened."""
    with contextlib.suppress(ValueError, RecursionError):
        if line.startswith('{"'):
            record = json.loads(line)
            return [part for key in _JSON_KEYS if key in record for part in str(record[key]).splitlines()] or [line]
        if string := _JSON_STRING.fullmatch(line):
            return str(json.loads(string[1])).splitlines()
    if "<br" in line:
        return _LINE_BREAK.split(line)
    return _FLATTENED_LABEL.split(line) if "Is debug build" in line or " GPU models and" in line else [line]


def clean(line: str) -> str:
    if not line.isascii():
        line = unicodedata.normalize("NFKC", line)
    line = _INVISIBLE.sub(" ", strip_escapes(line))
    for written, meant in _ENTITIES.items():
        line = line.replace(written, meant)
    position = 0
    for _ in range(_MAX_PREFIXES):
        prefix = _PREFIX.match(line, position)
        if not prefix:
            break
        position = prefix.end()
    return line[position:].strip().rstrip("`").rstrip()
