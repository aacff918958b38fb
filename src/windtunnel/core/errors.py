"""The ways in which a command fails. Each message names the cause and the next step."""

from typing import Any


class _Failure(Exception):
    """A problem, and the advice that follows it in the message. A caller that has other advice keeps the problem."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}" if advice else problem)
        self.problem, self.advice = problem, advice


class InputError(_Failure):
    """The input is unusable, or torch is missing. Exit status 2."""


class WriteError(InputError):
    """The work was done, but a file that was asked for could not be written. `report` holds the result."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a rehearsal. `report` holds the figures so far. Exit status 130."""

    def __init__(self, report: Any) -> None:
        super().__init__()
        self.report = report


class NoVerdictError(_Failure):
    """The script failed or could not be run to an answer. Exit status 3."""

    def __init__(self, problem: str, advice: str = "", *, file: str | None = None, line: int | None = None) -> None:
        super().__init__(problem, advice)
        self.file = file
        self.line = line
