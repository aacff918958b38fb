"""Diverts the writes of every program, by overlay mounts that only the script's processes see."""

import os
import re
from collections.abc import Iterable

from . import kernel

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")


def mount_over(anchors: list[str], writable: list[str], layer: str, scratch: str) -> list[str]:
    """Cover the folders where the script is likely to write, and return them. Raises OSError where none can be."""
    privileged = _enter_namespace()
    working_folder = os.getcwd()
    real = {path: os.open(path, os.O_PATH) for path in writable}
    mounts = _mount_points()
    anchors = [path for path in anchors if not is_under(path, [*SYSTEM_FOLDERS, *real])]
    roots = {root for anchor in anchors if (root := _widest_root(anchor, mounts, privileged))}
    # All are opened first, since the first mount may cover the scratch folder.
    layers = {
        root: _open_layers(root, f"{layer}/files{root}", f"{scratch}/overlay/{number}")
        for number, root in enumerate(sorted(roots))
        if not is_under(root, roots - {root})
    }
    covered = [root for root, options in layers.items() if _mount_overlay(root, options, privileged)]
    if not covered:
        raise OSError("no overlay could be mounted")
    for path, descriptor in sorted(real.items()):
        if is_under(path, covered):
            _mount(f"/proc/self/fd/{descriptor}", path, None, _MS_BIND, None)
    os.chdir(working_folder)  # The old handle leads underneath the overlay.
    return covered


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def _enter_namespace() -> bool:
    """Take a private copy of the mount table. Returns whether that needed no user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        kernel.call("unshare", _CLONE_NEWNS)
        privileged = True
    except OSError:
        kernel.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        privileged = False
    # Without this the mounts would spread back to the whole machine.
    _mount("none", "/", None, _MS_REC | _MS_PRIVATE, None)
    return privileged


def _mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [row.split(b" ")[4] for row in table]
    return [os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in escaped]


def _widest_root(anchor: str, mounts: list[str], privileged: bool) -> str | None:
    """The highest folder around the anchor that an overlay can cover without hiding a mount."""
    root, folder = None, anchor
    while folder != "/" and not any(mount.startswith(folder + "/") for mount in mounts):
        status = os.stat(folder)
        # In a user namespace the kernel cannot copy up what belongs to another user or group.
        if not privileged and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            break
        root, folder = folder, os.path.dirname(folder)
    return root


def _open_layers(root: str, upper: str, work: str) -> str:
    """Mount options that name the layers by descriptor, since a path may hold commas and colons."""
    for folder in (upper, work):
        os.makedirs(folder, exist_ok=True)
    os.chmod(upper, os.stat(root).st_mode)
    folders = {"lowerdir": root, "upperdir": upper, "workdir": work}
    return ",".join(f"{role}=/proc/self/fd/{os.open(path, os.O_PATH)}" for role, path in folders.items())


def _mount_overlay(root: str, layers: str, privileged: bool) -> bool:
    options = f"{layers},index=off" + ("" if privileged else ",userxattr")
    # `volatile` (Linux 5.10) spares a sync of the whole disk when the mount goes.
    for attempt in (options + ",volatile", options):
        try:
            _mount("overlay", root, "overlay", 0, attempt)
        except OSError:
            continue
        return True
    return False


def _mount(source: str, target: str, kind: str | None, flags: int, options: str | None) -> None:
    source_bytes, target_bytes, kind_bytes, option_bytes = (
        None if text is None else os.fsencode(text) for text in (source, target, kind, options)
    )
    kernel.call("mount", source_bytes, target_bytes, kind_bytes, flags, option_bytes)
