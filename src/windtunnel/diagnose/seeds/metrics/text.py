"""Samples in printed lines: `loss=0.31`, `loss: 0.31`, `loss 0.31`, a dict, JSON, or a table's row."""

import ast
import json
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator

from windtunnel.core.units.text import strip_escapes
from windtunnel.diagnose.seeds.metrics.samples import Sample, normalise
from windtunnel.diagnose.seeds.metrics.values import NUMBER, WRAPPER, cell_sample, nested_samples, number_sample

# In `val loss: 0.4` the word ahead is part of the name. In `epoch done loss: 0.4` it is not.
_SPLIT = r"(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|eval(?:uation)?|dev)"
_SPLIT_WORD = re.compile(rf"(?<![\w/-]){_SPLIT}(?![\w/-])", re.I)
_SPLITS = {"tra": "train", "tes": "test"}
_START = r"(?<![\w/@])(?<!\w[.-])"
_VALUE = rf"['\"]?(?P<mark>\s{{0,80}}(?:->|=>|[=:|│┃])|\s)\s{{0,80}}{WRAPPER}(?P<digits>{NUMBER})"
_ANY_NAME = re.compile(rf"{_START}(?P<name>(?:{_SPLIT} )?[^\W\d][\w/@.-]{{0,60}}){_VALUE}", re.I)
_FIELD_END = re.compile(r"%?\s*(?:$|[,;|│])")
_NAMES_FROM_LINES = 2_000
_CONTEXT_CHARACTERS = 60


def text_samples(lines: Iterable[str], wanted: str) -> Iterator[Sample]:
    """Those named `wanted`, under any heading, and maybe others."""
    words = normalise(wanted).split("_")
    name = r"[\s_/-]+".join(map(re.escape, words))
    field = re.compile(rf"{_START}(?P<name>(?:{_SPLIT} |(?:[\w.-]{{1,60}}/){{1,8}})?{name}){_VALUE}", re.I)
    for line in lines:
        if words[-1] in line.casefold():
            yield from _line_samples(strip_escapes(line), field)


def every_text_sample(lines: Iterable[str]) -> Iterator[Sample]:
    """Whatever looks like a metric near the end, to tell the user what there is."""
    for line in deque(lines, _NAMES_FROM_LINES):
        yield from _line_samples(strip_escapes(line), _ANY_NAME)


def pattern_samples(lines: Iterable[str], pattern: re.Pattern[str], name: str) -> Iterator[Sample]:
    for line in lines:
        for match in pattern.finditer(strip_escapes(line)):
            cell = match["value"] if "value" in pattern.groupindex else match[match.lastindex or 0]
            text = _around(match)
            # `([\d.]+)` also takes the full stop that ends a sentence.
            sample = cell_sample(name, (cell or "").removesuffix("."), text)
            yield sample or Sample(name, None, text, f"the pattern took {cell!r}, which is not a number")


def _line_samples(line: str, field: re.Pattern[str]) -> Iterator[Sample]:
    start, end = line.find("{"), line.rfind("}") + 1
    data = _decode(line[start:end]) if 0 <= start < end else None
    if data is None:
        yield from _field_samples(line, field)
        return
    yield from _field_samples(line[:start], field)
    yield from nested_samples(data)
    for message in data.values():  # A JSON logger wraps the printed line.
        if isinstance(message, str):
            yield from _field_samples(message, field)
    yield from _field_samples(line[end:], field)


def _field_samples(line: str, field: re.Pattern[str]) -> Iterator[Sample]:
    for match in field.finditer(line):
        # After a mere space, a whole number may be prose: `averaging loss 3 times`.
        if match["mark"].isspace() and match["digits"].isdigit() and not _FIELD_END.match(line, match.end()):
            continue
        ahead = _SPLIT_WORD.findall(line, max(match.start() - _CONTEXT_CHARACTERS, 0), match.start())
        split = _SPLITS.get(ahead[-1][:3].lower(), "validation") if ahead else None
        yield number_sample(match["name"], match["digits"], _around(match))._replace(split=split)


def _decode(text: str) -> dict[object, object] | None:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of bad escapes in the script's strings.
                data = _literal(ast.parse(text, mode="eval").body)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            return None
    return data if isinstance(data, dict) else None


def _literal(node: ast.expr | None) -> object:
    """Like `ast.literal_eval`, but `nan` and `tensor(0.3, device='cuda:0')` give their numbers."""
    match node:
        case ast.Dict(keys, values):
            return {str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Call(args=[first, *_]):
            return _literal(first)
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return name
        case ast.UnaryOp(ast.USub(), operand):
            return f"-{_literal(operand)}"
    raise ValueError(node)


def _around(match: re.Match[str]) -> str:
    start = max(match.start() - _CONTEXT_CHARACTERS, 0)
    return " ".join((("…" if start else "") + match.string[start : match.end()][:200]).split())
