"""Numbers as programs print them."""

import re
from collections.abc import Iterator

from windtunnel.diagnose.seeds.metrics.samples import Sample

# A comma belongs to the number only ahead of its point: `0.31,0.45` is two numbers.
NUMBER = (
    r"[-+\u2212]?(?:nan\b|inf(?:inity)?\b|"
    r"(?:\d+(?:[,:]\d+)*(?:\.\d*)?|\.\d+)(?:\.\d+)*(?:e[-+]?\d+)?(?:/\d+(?![\d.])|(?-i:[kKM])\b)?)"
)
WRAPPER = r"(?:[a-z_][\w.]{0,30}\(|[\['\"]){0,4}\s{0,20}"
"""What a repr puts ahead of a number: `tensor([`, `np.float32(`, a quote."""
BLANKS = ("", "-", "na", "n/a", "none", "null")

_WHOLE = re.compile(rf"\s*{WRAPPER}({NUMBER})\s*(?:%|\]*(?:,\s[^)]*)?\))?\s*", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6}


def number_sample(name: str, digits: str, text: str) -> Sample:
    """`digits` is a match of `NUMBER`."""
    try:
        return Sample(name, _to_float(digits.replace("\u2212", "-")), text)
    except (ValueError, ZeroDivisionError):
        return Sample(name, None, text, f"{digits} can be read in more than one way")


def cell_sample(name: str, cell: str, text: str) -> Sample | None:
    """The sample in a string that holds one number and no more."""
    match = _WHOLE.fullmatch(cell) if len(cell) < 200 else None
    return match and number_sample(name, match[1], text)


def _to_float(digits: str) -> float:
    top, slash, bottom = digits.partition("/")
    if slash:
        # `9912/10000` is a share. In `0.31/2` the second number is something else.
        return int(top) / int(bottom) if top.isdigit() else _to_float(top)
    if digits[-1] in _SCALES:
        return _to_float(digits[:-1]) * _SCALES[digits[-1]]
    if _THOUSANDS.fullmatch(digits):
        if digits.count(",") == 1 and "." not in digits:
            raise ValueError(digits)  # 1,234
        return float(digits.replace(",", ""))
    return float(digits.replace(",", "."))


def nested_samples(data: object, name: str = "") -> Iterator[Sample]:
    """The numbers in decoded JSON or a dict. Keys join with a slash, and a list is a series."""
    if isinstance(data, dict):
        for key, inner in data.items():
            yield from nested_samples(inner, f"{name}/{key}" if name else str(key))
    elif isinstance(data, list | tuple):
        for inner in data:
            yield from nested_samples(inner, name)
    elif data is None or (isinstance(data, str) and data.lower() in BLANKS):
        yield Sample(name, None, f"{name}: {'null' if data is None else repr(data)}")
    elif isinstance(data, float):
        yield Sample(name, data, f"{name}: {data}")
    elif isinstance(data, int | str) and (sample := cell_sample(name, str(data), f"{name}: {data}")):
        yield sample
