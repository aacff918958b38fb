"""What a command that rehearses tells of its work."""

from windtunnel.core.results.fit import Trial


class Progress:
    """This one tells nobody."""

    def begin(self, what: str, *, is_silent: bool = True) -> None:
        """A rehearsal starts. `what` follows "Rehearsing", and `is_silent` is whether the script's output is hidden."""

    def tried(self, option: str, trial: Trial) -> None:
        """One rehearsal of a search has ended."""


SILENT = Progress()
