"""Where a value goes among a script's arguments."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass

from windtunnel.core.errors import InputError
from windtunnel.runtime import Job

_SLOT = "{}"
_NAME = re.compile(r"(-{1,2}|\+{0,2})[A-Za-z_][\w./@-]*(?P<equals>=?)(?P<value>\d{0,9})")
_DECLARED = re.compile(r"""["'](--[\w-]+)["']""")
_BATCH = re.compile(r"(batch([-_]?size)?|\bbs)=?$", re.IGNORECASE)
_OTHER_BATCH = re.compile(r"eval|val(id)?\w*[-_.]|test|global|total|effective", re.IGNORECASE)
_FORMS = "an option (--fit=--batch-size), an override (--fit=data.batch_size=), or {} for a {} among the arguments"


@dataclass(frozen=True)
class Varied:
    """A script's arguments, with gaps where the value goes."""

    name: str
    words: tuple[tuple[str, ...], ...]
    """Each argument, cut at its gaps."""
    given: int | None = None
    """The value that the arguments came with."""

    def arguments(self, value: int) -> tuple[str, ...]:
        return tuple(str(value).join(pieces) for pieces in self.words)


def likely_batch_option(job: Job) -> str | None:
    """What `--fit` would be given: from the script's arguments, else from the options that its source declares."""
    names = [
        name + "=" * (name[:1] != "-")
        for word in job.arguments
        for name in [word.partition("=")[0]]
        if word.startswith("-") or "=" in word
    ]
    if job.script:
        names += _DECLARED.findall("".join(linecache.getlines(str(job.script))))
    return next((name for name in names if _BATCH.search(name) and not _OTHER_BATCH.search(name)), None)


def name_of(option: str) -> str:
    """What to call it in a message."""
    option = option.strip()
    return "value" if option == _SLOT else option if _SLOT in option else option.partition("=")[0]


def find_varied(option: str, arguments: Sequence[str]) -> Varied:
    option = option.strip()
    if _SLOT in option:
        return _with_slots(option, arguments)
    match = _NAME.fullmatch(option)
    if not match:
        raise InputError(f"--fit takes {_FORMS}, not {option[:80]!r}.")
    name = name_of(option)
    if varied := _in_place(name, arguments):
        return varied
    if not name.startswith("-") and not match["equals"]:
        raise InputError(f"--fit takes {_FORMS}. Did you mean --fit=--{name} or --fit={name}=?")
    # argparse takes a long option's value either way, and scripts that read sys.argv themselves want the equals sign.
    is_short = re.fullmatch(r"-[^-].*", name) and not match["equals"]
    added = [(name,), ("", "")] if is_short else [(f"{name}=", "")]
    return Varied(name, _add(arguments, added), int(match["value"] or 0) or None)


def _with_slots(option: str, arguments: Sequence[str]) -> Varied:
    words = option.split()
    if option != _SLOT and not set(words) <= set(arguments):
        return Varied(option, _add(arguments, [tuple(word.split(_SLOT)) for word in words]))
    if not any(_SLOT in word for word in arguments):
        raise InputError("--fit={} needs a {} among the script's arguments, as in: train.py --batch-size {}")
    return Varied(name_of(option), tuple(tuple(word.split(_SLOT)) for word in arguments))


def _in_place(name: str, arguments: Sequence[str]) -> Varied | None:
    """Every mention is replaced, since parsers differ in which one they heed."""
    # Parsers that take both --batch-size and --batch_size are common, and so is Hydra's + before a key.
    spelling = "[-_]".join(map(re.escape, re.split(r"(?<=\w)[-_]", name.lstrip("+"))))
    pattern = spelling if name.startswith("-") else rf"(?:--|\+{{0,2}}){spelling}"
    joined = re.compile(rf"({pattern}=)(.*)" + (rf"|({pattern})(\d+)" if len(name) == 2 and name[0] == "-" else ""))
    words: list[tuple[str, ...]] = [(word,) for word in arguments]
    given = None
    for index, word in enumerate(arguments):
        if match := joined.fullmatch(word):
            before, given = (part for part in match.groups() if part is not None)
            words[index] = (before, "")
        elif re.fullmatch(pattern, word):
            given = "".join(arguments[index + 1 : index + 2])
            if not given or re.match(r"--?[A-Za-z]", given):
                raise InputError(f"{word} has no value among the script's arguments. Give it one, or leave it out.")
            words[index + 1] = ("", "")
    if given is None:
        return None
    return Varied(name, tuple(words), (int(given) or None) if re.fullmatch(r"[0-9]{1,9}", given) else None)


def _add(arguments: Sequence[str], added: Sequence[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
    """At the end of the options, which a lone -- marks."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return (*((word,) for word in arguments[:end]), *added, *((word,) for word in arguments[end:]))
