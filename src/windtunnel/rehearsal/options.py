"""A rehearsal's options as people give them."""

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.attempt import StepsWanted

OLDEST_TORCH = "2.10"
"""The first release in which a backend can be written in Python."""


def parse_steps(given: str | int) -> StepsWanted:
    word = str(given).strip().lower()
    if word == "auto":
        return "auto"
    if word == "all":
        return "all"
    if word.isdecimal() and len(word) < 10 and int(word) > 0:
        return int(word)
    raise InputError(f"--steps takes auto, all or a whole number from 1 up, not {given!r}.")
