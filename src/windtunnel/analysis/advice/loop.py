"""Who runs the training loop, and what feeds it. A user of a trainer has settings to change, and no loop."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.trace.length import Batch
from windtunnel.core.trace.notes import LoaderStarted, TrainerStarted
from windtunnel.core.trace.shared import Frame, users_line

_HEADING = "# Among the arguments of "


class Loop(NamedTuple):
    stack: Frame | None = None
    """Where the settings are made."""
    library: str | None = None
    """`transformers` or `lightning`. None where the loop is the script's own."""
    settings: str = ""
    """The class that takes the settings."""
    accumulation: int | None = None
    """Batches to a step. None where the library cannot be told to accumulate."""
    batch_size: int | None = None

    def fix(self, otherwise: str, *, transformers: Iterable[str] = (), lightning: Iterable[str] = ()) -> str:
        """As keyword arguments, where the library at work has some for it."""
        arguments = list({"transformers": transformers, "lightning": lightning}.get(self.library or "", ()))
        if not arguments:
            return otherwise
        return "\n".join([f"{_HEADING}{self.settings}{at_line(self.stack)}:", *(f"{each}," for each in arguments)])

    def in_precision(self, otherwise: str, name: str, replacing: str | None = None) -> str:
        """`name` is `bf16` or `fp16`. Both libraries add a scaler by themselves."""
        flags = [f"{name}=True", *[f"{replacing}=False"] * bool(replacing)]
        return self.fix(otherwise, transformers=flags, lightning=[f'precision="{name.removeprefix("fp")}-mixed"'])


def find_loop(job: Subject) -> Loop:
    return next((Loop(**note._asdict()) for note in reversed(job.of(TrainerStarted))), Loop())


def find_loader(job: Subject) -> LoaderStarted | None:
    """The one that feeds the steady steps, and not one that evaluates: the last to start before its first batch."""
    fed = Counter(entry.loader for entry in job.in_window() if type(entry) is Batch)
    busiest, started = max(fed, key=fed.__getitem__, default=None), None
    for entry in job.entries if fed else ():
        if type(entry) is LoaderStarted:
            started = entry
        elif type(entry) is Batch and entry.loader == busiest:
            break
    return started


def join_fixes(fixes: Iterable[str]) -> str:
    """Several as one, with all of a trainer's arguments last, under one heading."""
    code, arguments = [], []
    for fix in fixes:
        before, heading, after = fix.partition(_HEADING)
        code += before.splitlines()
        arguments += (heading + after).splitlines()
    return "\n".join([*code, *dict.fromkeys(arguments)])


def at_line(stack: Frame | None) -> str:
    """For a comment in a fix that belongs elsewhere than at its finding's line."""
    file, line = users_line(stack)
    return f" ({PurePath(file).name}:{line})" if file else ""
