"""The kernel's part of the sandbox. The supervisor applies it to the process that is about to become the command."""

import json
import os
from typing import TypedDict

from . import landlock, overlay


class SandboxConfig(TypedDict):
    """Written by `runtime.sandbox`. Every path is absolute."""

    scratch: str
    layer: str
    """Where diverted writes go: `files/` mirrors the file system, `deleted/` marks removals, `tmp/` is TMPDIR."""
    writable: list[str]
    """Where writes are real."""
    anchors: list[str]
    """Folders where the command is likely to write."""
    skip: list[str]
    """Linux's features to do without."""


def confine(config: SandboxConfig, *, with_overlay: bool) -> None:
    """Raises OSError where an overlay is wanted and none can be mounted."""
    overlaid = []
    if with_overlay and "overlay" not in config["skip"]:
        overlaid = overlay.mount_over(config["anchors"], config["writable"], config["layer"], config["scratch"])
    locked = "landlock" not in config["skip"] and landlock.confine([*config["writable"], *overlaid])
    with open(os.path.join(config["scratch"], "guard.json"), "w", encoding="utf-8") as file:
        json.dump({"overlaid": overlaid, "landlock": locked}, file)
