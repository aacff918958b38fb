"""Diverts the writes of every program, by overlay mounts that only the script's processes see."""

import contextlib
import os
import re
from collections.abc import Iterable

from . import kernel
from .layer import SHARED_MEMORY, SYSTEM_FOLDERS

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000


def mount_over(anchors: list[str], writable: list[str], layer: str, scratch: str) -> tuple[list[str], int | None]:
    """Cover the folders where the script is likely to write. Raises OSError where none can be.

    Returns them, and a descriptor of the folder that takes the writes to /dev/shm.
    """
    privileged = _enter_namespace()
    working_folder = os.getcwd()
    real = {path: os.open(path, os.O_PATH) for path in writable}
    mounts = _mount_points()
    anchors = [path for path in anchors if not is_under(path + "/", [*SYSTEM_FOLDERS, *real])]
    roots = {root for anchor in anchors if (root := _widest_root(anchor, mounts, privileged))}
    # All are opened first, since the first mount may cover the scratch folder.
    layers = {
        root: _open_layers(root, f"{layer}/files{root}", f"{scratch}/overlay/{number}")
        for number, root in enumerate(sorted(roots))
        if not is_under(root, roots - {root})
    }
    shared = os.path.realpath(SHARED_MEMORY)
    descriptor_of_shared = None
    if not is_under(shared, [*roots, *real]) and _widest_root(shared, mounts, True):
        with contextlib.suppress(OSError):
            layers[shared], descriptor_of_shared = _open_layers_in_memory(shared, f"{scratch}/overlay/shared")
    covered = [root for root, options in layers.items() if _mount_overlay(root, options, privileged)]
    if not set(covered) - {shared}:
        raise OSError("no overlay could be mounted")
    for path, descriptor in sorted(real.items()):
        if is_under(path, covered):
            _mount(f"/proc/self/fd/{descriptor}", path, None, _MS_BIND, None)
    os.chdir(working_folder)  # The old handle leads underneath the overlay.
    return covered, descriptor_of_shared


def hide(devices: list[str]) -> None:
    for path in devices:
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                _mount("tmpfs", path, "tmpfs", 0, None)
            else:
                _mount(os.devnull, path, None, _MS_BIND, None)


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


def _open_layers_in_memory(root: str, folder: str) -> tuple[str, int]:
    """Loader workers pass each batch through /dev/shm, so its overlay is as fast and as large as it is."""
    os.makedirs(folder)
    status = os.statvfs(root)
    _mount("tmpfs", folder, "tmpfs", 0, f"size={status.f_blocks * status.f_frsize}")
    return _open_layers(root, f"{folder}/files", f"{folder}/work"), os.open(f"{folder}/files", os.O_RDONLY)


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
