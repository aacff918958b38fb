"""What a long command is doing, on standard error."""

import contextlib
from collections.abc import Iterator

from windtunnel.core.results.fit import Trial
from windtunnel.core.units.numbers import format_bytes
from windtunnel.rehearsal.progress import Progress
from windtunnel.render.terminal import make_console, plain
from windtunnel.render.waiting import spinning

_OUTCOMES = {
    "fits": ("fits", "green"),
    "out-of-memory": ("does not fit", "red"),
    "no-verdict": ("no verdict", "yellow"),
    "failed": ("failed", "yellow"),
}


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    with contextlib.ExitStack() as spinner:
        yield _ShownProgress(spinner)


class _ShownProgress(Progress):
    """A spinner in a terminal. A log, and a terminal that the script writes to, get a line for each rehearsal."""

    def __init__(self, spinner: contextlib.ExitStack) -> None:
        self._console, self._spinner = make_console(stderr=True), spinner

    def begin(self, what: str, *, is_silent: bool = True) -> None:
        self._spinner.close()
        if is_silent and self._console.is_interactive:
            self._spinner.enter_context(spinning(f"Rehearsing {what}", self._console))
        else:
            self._console.print(plain(f"Rehearsing {what}", "dim"), soft_wrap=True)

    def tried(self, option: str, trial: Trial) -> None:
        self._spinner.close()
        line = plain(f"{option} at {trial.value:,}: ").append(*_OUTCOMES[trial.outcome])
        self._console.print(line.append(f", needs {format_bytes(trial.needed_bytes)}") if trial.needed_bytes else line)
