"""Masks secrets in all that is meant for sharing: pages, timelines, snapshots and saved runs.

A secret is known by the name that it is given, or by its own form. Once known, it is masked wherever else it stands.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

MASK = "***"
MIN_REPEATED_LENGTH = 8
"""A shorter value is masked only beside its name. Elsewhere it is more likely a word or a number."""
MIN_KEY_LENGTH = 12
"""For a `key` that does not say what it opens, since `key="loss"` is no secret."""

_Data = TypeVar("_Data")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|\bpass|\bpw|\w pwd|credentials?|\bauth|authorization|cookie|webhook|\bdsn"
    r"|\bsig|signature|token|connection string|(api|access|secret|private|account|license) ?key)( url| uri| value)?$"
    r"|access key id$"
)
_VOCABULARY_NAME = re.compile(r"\b(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|special|per|max|next) token$")
_OPTION = re.compile(r"--?[\w.-]+")
_SETTING = re.compile(r"\+*[\w.-]+")
_NAME = r"(?<![\w.])(?P<name>[A-Za-z_][\w.-]{0,80})"
_QUOTED = r"""[rbfRBF]{0,2}(?P<quote>\"\"\"|'''|["'])(?P<value>(?:\\.|(?!(?P=quote))[^\\]){1,8000})(?P=quote)"""
_NAMED = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # KEY = "...", KEY: str = "...", environ["KEY"] = "...", {"key": "..."}, --key='...'
        rf"""{_NAME}["']?\]?(?:: ?[\w\[\]| .]{{1,40}}?)?[ \t]*(?:==?|:=?)[ \t]*(?:\(\s*)?{_QUOTED}""",
        # getenv("KEY", "..."), ["--key", "..."], add_argument("--key", type=str, default="...")
        rf"""["']-{{0,2}}{_NAME}["'](?:,\s*|\) or |,[^()]{{0,200}}?\bdefault ?= ?){_QUOTED}""",
        rf"(?<![\w-])--?{_NAME}[ \t]+{_QUOTED}",
        # The same in a command, a URL's query or a YAML file, without quotes.
        rf"""(?<![\w-])--?{_NAME}[ \t]+(?P<value>[^\s"'-]\S*)""",
        rf"""{_NAME}=(?P<value>[^\s"'=$({{&][^\s"'&]*)""",
        rf"""(?m)^[ \t]*{_NAME}: (?P<value>[^\s"'$]\S*)[ \t]*(?:#[^\n]*)?$""",
    )
]
_BY_FORM = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"\b(?P<value>(?:hf_|gh[opsur]_|AKIA|ASIA)[A-Za-z0-9]{16,}|(?:sk-|xox[a-z]-|glpat-|AIza|wandb_v1_)[\w-]{20,})",
        r"\b(?P<value>github_pat_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        r"://[^\s/:@]*:(?P<value>[^\s/]+)@",
        r"://(?P<value>[^\s/:@]{16,})@",
        r"(?:hooks\.slack\.com/\w+/|/api/webhooks/|api\.telegram\.org/bot|hc-ping\.com/)(?P<value>[\w:/-]+)",
        r"\b(?:Bearer|Basic) (?P<value>[\w.~+/=-]{8,})",
        r"PRIVATE KEY-----(?P<value>.+?)-----END",
        rf"(?:\blogin\(|\bauth ?= ?\()(?:[^(),]*,)??\s*(?:\w+ ?= ?)?{_QUOTED}\s*\)",
        r"\bwandb login (?:--\S+ )*(?P<value>\w{16,})",
    )
]
# What stands after `token=` in code, and is no secret: a variable's attribute, a call or a constant.
_CODE = re.compile(r"(?:True|False|None|true|false|null|str|int|(?:args|self|cfg|config|os)\.[\w.]+)\W*|[\w.]+[(\[].*")


def mask_command(words: Sequence[str]) -> list[str]:
    return Secrets().mask_command(words)


class Secrets:
    """Those in the environment, and in a command, and in each text that it has been asked to mask."""

    def __init__(self, command: Sequence[str] = ()) -> None:
        self._values = {
            value
            for name, value in os.environ.items()
            if _is_secret(name, value) and len(value) >= MIN_REPEATED_LENGTH and not os.path.exists(value)
        }
        self.mask_command(command)

    def mask_command(self, words: Sequence[str]) -> list[str]:
        masked = list(words)
        for position, (before, word) in enumerate(zip(["", *words], words, strict=False)):
            name, equals, value = word.partition("=")
            if before == "-c" or (len(words) == 1 and not word.startswith(("-", "+"))):
                continue  # A shell's whole line, which is masked as text.
            if _OPTION.fullmatch(before) and not word.startswith("--") and _is_secret(before, word):
                masked[position] = MASK
                self._remember(word)
            elif equals and _SETTING.fullmatch(name) and _is_secret(name, value):
                masked[position] = f"{name}={MASK}"
                self._remember(value)
        return list(map(self.mask, masked))

    def mask(self, text: str) -> str:
        """The text keeps its number of lines."""
        spans = list(_secret_spans(text))
        for start, end in spans:
            self._remember(text[start:end])
        spans += [found.span() for value in self._values for found in re.finditer(re.escape(value), text)]
        pieces, position = [], 0
        for start, end in sorted(spans):
            if start >= position:
                pieces += [text[position:start], MASK]
            pieces.append("\n" * text.count("\n", max(start, position), end))
            position = max(position, end)
        return "".join(pieces) + text[position:]

    def mask_all(self, data: _Data) -> _Data:
        """Lists and dictionaries, with each string among their values masked. What was shared stays shared."""
        mask_text = functools.cache(self.mask)
        done: dict[int, Any] = {}

        def visit(part: Any) -> Any:
            if isinstance(part, str):
                return mask_text(part)
            if not isinstance(part, dict | list | tuple):
                return part
            if id(part) not in done:
                is_mapping = isinstance(part, dict)
                done[id(part)] = {key: visit(part[key]) for key in part} if is_mapping else type(part)(map(visit, part))
            return done[id(part)]

        masked: _Data = visit(data)
        return masked

    def _remember(self, value: str) -> None:
        if len(value) >= MIN_REPEATED_LENGTH:
            self._values.add(value)


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _NAMED:
        # Matches may overlap, as in `note = "token='...'"`.
        position = 0
        while found := pattern.search(text, position):
            is_code = "quote" not in pattern.groupindex and _CODE.fullmatch(found["value"])
            if _is_secret(found["name"], found["value"]) and not is_code:
                yield found.span("value")
            position = found.end("name")
    for pattern in _BY_FORM:
        yield from (found.span("value") for found in pattern.finditer(text))


def _is_secret(name: str, value: str) -> bool:
    words = " ".join(_WORD.findall(name)).lower()
    if _SECRET_NAME.search(words):
        return not _VOCABULARY_NAME.search(words)
    return words.rpartition(" ")[2] == "key" and len(value) >= MIN_KEY_LENGTH and not re.fullmatch(r"[a-z_./]+", value)
