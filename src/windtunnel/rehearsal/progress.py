"""What a command that rehearses tells of its work."""

from typing import Protocol

from windtunnel.core.results.run import FitTrial


class Progress(Protocol):
    def begin(self, what: str, *, is_silent: bool = True) -> None:
        """A rehearsal starts. `what` follows "Rehearsing", and `is_silent` is whether the script's output is hidden."""

    def tried(self, option: str, trial: FitTrial) -> None:
        """One rehearsal of a search has ended."""


class _Silent:
    def begin(self, what: str, *, is_silent: bool = True) -> None:
        pass

    def tried(self, option: str, trial: FitTrial) -> None:
        pass


SILENT: Progress = _Silent()
