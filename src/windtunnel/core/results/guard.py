"""What kept a script from doing harm, and what it kept."""

import msgspec


class GuardReport(msgspec.Struct, frozen=True, kw_only=True):
    overlaid: list[str] = []
    """Folders in which the writes of every program were diverted. Elsewhere only Python's were."""
    landlock: bool = False
    """Whether the kernel refused each write that was not diverted."""
    allowed: list[str] = []
    """Paths that the user opened for real writes."""
    diverted: list[str] = []
    """The first files and folders that the script wrote or deleted, none of them for real."""
    diverted_count: int = 0
    downloads_kept: list[str] = []
    """Complete downloads that were added to a real cache."""
    switched_off: list[str] = []
    """Trackers and uploads that the script reached for."""
