"""Who runs the training loop, and what feeds it. A user of a trainer has settings to change, and no loop."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.paths import place
from windtunnel.core.results.fix import Fix, TrainerArguments
from windtunnel.core.trace.entries import Batch
from windtunnel.core.trace.notes import LoaderStarted, TrainerStarted
from windtunnel.core.trace.shared import Frame, users_line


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

    def fix(self, code: str, *, transformers: Iterable[str] = (), lightning: Iterable[str] = ()) -> Fix:
        """Keyword arguments where the library at work has some for it, else the code."""
        keywords = tuple({"transformers": transformers, "lightning": lightning}.get(self.library or "", ()))
        if not keywords:
            return Fix(code=code)
        return Fix(arguments=TrainerArguments(f"{self.settings}{at_line(self.stack)}", keywords))

    def in_precision(self, code: str, name: str, replacing: str | None = None) -> Fix:
        """`name` is `bf16` or `fp16`. Both libraries add a scaler by themselves."""
        flags = [f"{name}=True", f"{replacing}=False"] if replacing else [f"{name}=True"]
        return self.fix(code, transformers=flags, lightning=[f'precision="{name.removeprefix("fp")}-mixed"'])


def find_loop(job: Subject) -> Loop:
    return next((Loop(**note._asdict()) for note in reversed(job.trace.of(TrainerStarted))), Loop())


def find_loader(job: Subject) -> LoaderStarted | None:
    """The one that feeds the steady steps, and not one that evaluates: the last to start before its first batch."""
    fed = Counter(entry.loader for entry in job.in_window() if type(entry) is Batch)
    busiest, started = max(fed, key=fed.__getitem__, default=None), None
    for entry in job.trace if fed else ():
        if type(entry) is LoaderStarted:
            started = entry
        elif type(entry) is Batch and entry.loader == busiest:
            break
    return started


def at_line(stack: Frame | None) -> str:
    """For a comment in a fix that belongs elsewhere than at its finding's line."""
    file, line = users_line(stack)
    return f" ({place(file, line, is_brief=True)})" if file else ""
