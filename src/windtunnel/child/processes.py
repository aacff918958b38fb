"""The processes of a command, as Linux's /proc shows them. The child has no psutil."""

import contextlib
import os
import posix
from io import FileIO

from ..core.scratch import TRACER_NAME


def children_of(parent: int) -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with contextlib.suppress(OSError, IndexError), FileIO(f"/proc/{name}/stat") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(name))
    return found


def command_of(pid: int) -> list[str]:
    with contextlib.suppress(OSError), FileIO(f"/proc/{pid}/cmdline") as file:
        return os.fsdecode(file.read()).rstrip("\0").split("\0")
    return [""]


def is_resource_tracker(pid: int) -> bool:
    """Whether the process clears the others' files out of /dev/shm once they are gone, and then ends by itself."""
    command = " ".join(command_of(pid))
    return "multiprocessing.resource_tracker" in command or "torch_shm_manager" in command


def ends_by_itself(pid: int) -> bool:
    """Whether the process serves the others, and ends when they have: a resource tracker, or the sandbox's tracer."""
    with contextlib.suppress(OSError), FileIO(f"/proc/{pid}/comm") as file:
        if file.read().strip() == TRACER_NAME.encode():
            return True
    return is_resource_tracker(pid)


def send_signal(pid: int, number: int) -> bool:
    while True:
        try:
            posix.kill(pid, number)
        except InterruptedError:  # While the sandbox's filter held the call.
            continue
        except OSError:
            return False
        return True


def kill_descendants(parent: int, number: int) -> None:
    for pid in children_of(parent):
        if not is_resource_tracker(pid):
            kill_descendants(pid, number)
            send_signal(pid, number)
