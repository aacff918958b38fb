"""Names from a fixed list, as people type them."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches


def split_names(given: Sequence[str]) -> list[str]:
    """The distinct names in options that may be repeated or hold lists, in lower case with hyphens."""
    words = (word for each in given for word in re.split(r"[\s,;+]+", each.lower().replace("_", "-")))
    return list(dict.fromkeys(filter(None, words)))


def suggest(name: str, known: Collection[str]) -> str:
    """A question that offers the nearest known name, or nothing."""
    near = [each for each in known if name in each.split("-")] or get_close_matches(name[:80], known, 1)
    return f" Did you mean {near[0]}?" if near else ""
