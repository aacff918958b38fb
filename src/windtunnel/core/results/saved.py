"""Reads back the JSON files that a command saved, each of which states the version of its format."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from windtunnel.core.errors import InputError

T = TypeVar("T")


def decode_saved(content: str | bytes, kind: type[T], file: Path, newest: int, key: str = "format") -> T | None:
    """The record in a file, or None where it is damaged or of another kind. A format after `newest` is refused."""
    try:
        fields = json.loads(content)  # Unlike msgspec, it carries a path that is not valid UTF-8.
        if fields[key] > newest:
            raise InputError(f"{file} was saved by a newer Windtunnel, in format {fields[key]}. Upgrade to read it.")
        return msgspec.convert(fields, kind)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None
