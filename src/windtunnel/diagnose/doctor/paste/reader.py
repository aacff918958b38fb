"""One pass over a paste, in bounded memory."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from windtunnel.core.errors import InputError
from windtunnel.core.units.counts import counted
from windtunnel.diagnose.doctor.paste.cleaning import clean, unwrap
from windtunnel.diagnose.doctor.paste.fields import SmiReader, read_fields
from windtunnel.diagnose.doctor.paste.packages import InstallReader, PackageReader
from windtunnel.diagnose.doctor.paste.symptoms import find_symptoms
from windtunnel.diagnose.doctor.stack import Stack

_PASTE_THIS = "Paste the output of `python -m torch.utils.collect_env`."
_MAX_REPEATS = 256
_MAX_SHAPES = 10_000
_FIELD_CHARACTERS = 4096
_BATCH_CHARACTERS = 65_536
_OVERLAP_CHARACTERS = 1024


def read_paste(lines: Iterable[str], name: str) -> Stack:
    """The stack that the text describes. `name` is what to call the text if it describes none."""
    stack = Stack("paste")
    smi, packages, installs = SmiReader(stack), PackageReader(stack), InstallReader(stack)
    census = _Census()
    previous = prose = ""
    for raw in chain.from_iterable(map(unwrap, _without_repeats(census.count(lines)))):
        whole = clean(raw)
        if not whole:
            continue
        line = whole[:_FIELD_CHARACTERS]
        read_fields(stack, line, previous)
        smi.read(line, previous)
        packages.read(line, previous)
        installs.read(line)
        previous = line
        prose += f" {whole}"
        if len(prose) > _BATCH_CHARACTERS:
            find_symptoms(stack, prose)
            prose = prose[-_OVERLAP_CHARACTERS:]
    find_symptoms(stack, prose)
    installs.read("")
    packages.finish()
    if not _says_something(stack):
        raise InputError(_nothing_known(name, census, stack))
    return stack


class _Census:
    """What was read, for the message about text with nothing in it."""

    def __init__(self) -> None:
        self.lines = 0
        self.first = ""
        self.is_binary = False

    def count(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self.lines += 1
            self.first = self.first or line.strip()[:60]
            self.is_binary = self.is_binary or "\0" in line
            yield line


def _without_repeats(lines: Iterable[str]) -> Iterator[str]:
    """A log repeats a few lines with new numbers. After many of one shape, the next has nothing to add."""
    sightings: Counter[int] = Counter()
    for line in lines:
        shape = hash(line.encode(errors="replace").translate(None, b"0123456789"))
        sightings[shape] += 1
        if sightings[shape] <= _MAX_REPEATS:
            yield line
        if len(sightings) > _MAX_SHAPES:
            sightings.clear()


def _says_something(stack: Stack) -> bool:
    facts = (stack.torch, stack.accelerator, stack.nvcc, stack.image, stack.request, stack.mig_instances)
    names = set(stack.symptoms) | set(stack.packages)
    return (
        any(fact is not None for fact in (*facts, stack.cuda_available))
        or stack.shows_gpu
        or bool(names - {"out_of_memory", "pip_index", "isolated_build", "numpy"})
    )


def _nothing_known(name: str, census: _Census, stack: Stack) -> str:
    if not census.first:
        return f"There is no text in {name}. {_PASTE_THIS}"
    if stack.seen("out_of_memory"):
        return f"{name} says nothing of the stack. It has an out-of-memory error, which `windtunnel oom` reads."
    if census.is_binary:
        return f"{name} is not text. Unpack an archive first, and in place of a screenshot give the text itself."
    return (
        f"Read {counted(census.lines, 'line')} of {name}, starting {census.first!r}, and found no "
        f"collect_env report, nvidia-smi or nvcc output, package list, Dockerfile or known CUDA error. {_PASTE_THIS}"
    )
