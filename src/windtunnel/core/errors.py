"""The two ways a command ends without an answer. Each message names the cause and the next step."""


class InputError(Exception):
    """The input is unusable, or torch is missing. Exit status 2."""


class NoVerdictError(Exception):
    """The script failed or could not be run to an answer. Exit status 3."""

    def __init__(self, message: str, *, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.file = file
        self.line = line
