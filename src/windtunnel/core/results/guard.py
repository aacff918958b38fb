"""What kept a script from doing harm, and what it kept."""

from typing import Literal

import msgspec

HeldKind = Literal["request", "download", "connection", "datagram", "signal", "program", "job"]


class HeldBack(msgspec.Struct, frozen=True, kw_only=True):
    """Something that the job tried, and that did not leave the sandbox."""

    kind: HeldKind
    """A `request` is one of HTTP, and a `download` is a GET or HEAD."""
    action: str
    """Such as "POST", "SIGTERM", a program or a job. Empty for a connection or a datagram."""
    target: str
    """A host and port, a socket's path, or a process. Never a URL's path, which may be a secret."""
    count: int = 1
    has_failed: bool = False
    """Whether the job got an error, or no answer, in place of a made-up success."""
    allow: str | None = None
    """The option that would let it through."""


class GuardReport(msgspec.Struct, frozen=True, kw_only=True):
    overlaid: list[str] = []
    """Folders in which overlay mounts diverted the writes of every program."""
    ptrace: bool = False
    """Whether, for want of an overlay, other programs than Python were traced to divert their writes."""
    landlock: bool = False
    """Whether the kernel refused each write that was not diverted."""
    seccomp: bool = False
    """Whether the kernel held back the traffic and signals of every process. Otherwise only Python's were."""
    allowed: list[str] = []
    """Paths that the user opened for real writes."""
    allowed_hosts: list[str] = []
    """Hosts that the user opened for real traffic."""
    allowed_programs: list[str] = []
    """Programs that the user let start where nothing can contain them."""
    diverted: list[str] = []
    """The first files and folders that the script wrote or deleted, none of them for real."""
    diverted_count: int = 0
    downloads_kept: list[str] = []
    """Complete downloads that were added to a real cache."""
    switched_off: list[str] = []
    """Trackers and uploads that the script reached for."""
    held_back: list[HeldBack] = []
    """The first of them, in the order in which each was first tried."""
