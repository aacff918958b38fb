"""The grammar of PYTORCH_ALLOC_CONF, after PyTorch's `ConfigTokenizer`: as lenient as it is, and no more."""

import re
from dataclasses import dataclass

INTERVALS = 16
"""`roundup_power2_divisions` has one figure for each doubling of size from 1 MiB to 64 GiB."""

# C++'s stoull and stod read the number at the start of a token and ignore the rest, so "128MB" is 128.
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_REAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Option:
    """One `key:value` pair. A bracketed value is kept as its tokens."""

    key: str
    tokens: list[str]
    index: int
    """Where the value stands among all the tokens."""

    def __str__(self) -> str:
        return f"{self.key}:{''.join(self.tokens)}"

    def word(self) -> str:
        if not self.tokens:
            raise ValueError(f"Index out of bounds in ConfigTokenizer: {self.key} has no value")
        return self.tokens[0]

    def boolean(self) -> bool:
        word = self.word()
        refusal = f"Expected 'True' or 'False' at index {self.index} in ConfigTokenizer but got '{word}'"
        require(word in ("True", "False"), refusal)
        return word == "True"

    def integer(self) -> int:
        return self._to_integer(self.word())

    def real(self) -> float:
        match = _REAL.match(self.word())
        if match is None:
            raise ValueError(f"stod: {self.key} needs a number but got '{self.word()}'")
        return float(match[0])

    def divisions(self) -> tuple[int, ...]:
        """`4`, or `[256:1,512:2,>:4]` with sizes in MiB, as one figure for each interval."""
        if self.word() == "[":
            return self._divisions_by_size()
        require(self.integer().bit_count() == 1, "For roundups, the divisions has to be power of 2")
        return (self.integer(),) * INTERVALS

    def _divisions_by_size(self) -> tuple[int, ...]:
        require(self.tokens[-1] == "]", "Expected closing bracket ']' in ConfigTokenizer but reached end of config")
        body = self.tokens[1:-1]
        require(len(body) % 4 in (0, 3), f"Index out of bounds in ConfigTokenizer: {self} is not a list of size:count")
        divisions = [0] * INTERVALS
        last: int | None = None
        for boundary, word in zip(body[0::4], body[2::4], strict=True):
            count = self._to_integer(word)
            require(count.bit_count() <= 1, "For roundups, the divisions has to be power of 2 or 0 to disable roundup")
            if boundary == ">":
                covered = range((last or 0) + 1, INTERVALS)
            else:
                size_mib = self._to_integer(boundary)
                require(size_mib.bit_count() == 1, "For roundups, the intervals have to be power of 2")
                index = min(size_mib.bit_length(), INTERVALS) - 1
                covered = range(0 if last is None else index, index + 1)
                last = index
            for interval in covered:
                divisions[interval] = count
        return tuple(divisions)

    def _to_integer(self, word: str) -> int:
        match = _INTEGER.match(word)
        if match is None or abs(int(match[0])) >= 2**64:
            raise ValueError(f"stoull: {self.key} needs a whole number but got '{word}'")
        return int(match[0]) % 2**64


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def read_options(text: str) -> list[Option]:
    """Split the text into options. PyTorch steps over the separators without looking at them, and so does this."""
    tokens = re.findall(r"[,:\[\]]|[^,:\[\]]+", re.sub(r"\s", "", text, flags=re.ASCII))
    options = []
    at = 0
    while at < len(tokens):
        start = end = at + 2
        if tokens[start : start + 1] == ["["]:
            end = tokens.index("]", start) if "]" in tokens[start:] else len(tokens)
        options.append(Option(tokens[at], tokens[start : end + 1], start))
        at = end + 2
    return options
