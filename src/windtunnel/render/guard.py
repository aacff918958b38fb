"""The guard's part of a report."""

from windtunnel.core.paths import place
from windtunnel.core.results.guard import GuardReport

_NAMED = 3


def describe_guard(guard: GuardReport) -> str:
    """What was diverted and switched off, then which guard was in force. The text holds the user's file names."""
    return f"{_what_it_did(guard)}. Guard: {_what_it_was(guard)}."


def _what_it_did(guard: GuardReport) -> str:
    parts = ["The script changed no files"]
    if guard.diverted_count:
        parts = [f"Writes to {_some(guard.diverted, guard.diverted_count)} went to a scratch folder, now deleted"]
    elif guard.allowed or not guard.landlock:
        parts = ["No write was diverted"]
    if guard.allowed:
        parts.append(f"writes to {_some(guard.allowed, len(guard.allowed))} were real")
    if count := len(guard.downloads_kept):
        parts.append(f"{count} complete download{'s were' if count > 1 else ' was'} kept")
    if guard.switched_off:
        parts.append(f"switched off: {', '.join(guard.switched_off)}")
    return "; ".join(parts)


def _what_it_was(guard: GuardReport) -> str:
    if guard.landlock:
        return "overlay mounts and Landlock" if guard.overlaid else "redirection in Python, and Landlock"
    if guard.overlaid:
        folders = _some(guard.overlaid, len(guard.overlaid))
        return f"overlay mounts without Landlock, so native code could write outside {folders}"
    return "redirection in Python only, so other programs and unknown native code could write for real"


def _some(paths: list[str], count: int) -> str:
    named = ", ".join(place(path, None) for path in paths[:_NAMED])
    return named if count <= _NAMED else f"{named} and {count - _NAMED} more"
