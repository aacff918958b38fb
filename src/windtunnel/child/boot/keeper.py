"""The process between the parent and the script. It confines the script, and outlives it to remove all it started.

The parent holds the other end of a socket. It sends a byte to stop the run, and the kernel closes the socket if the
parent is killed. The keeper sends two lines: the script's process id, then its return code.
"""

import contextlib
import json
import os
import resource
import selectors
import signal
import sys
import time
from typing import NoReturn

from ..sandbox import kernel, landlock, overlay
from .order import Order, in_scratch, read_order

_ENTER = os.path.join(os.path.dirname(__file__), "enter.py")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_JANITOR_SECONDS = 2
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def main(order_file: str) -> None:
    order = read_order(order_file)
    line = int(os.environ.pop("WINDTUNNEL_LINE"))
    os.set_inheritable(line, False)
    signals = _signals_as_pipe()
    # Orphans then come to us, even those that left the session, as torchrun's ranks do.
    adopts = (
        "adoption" not in order["skip"] and os.path.exists("/proc/self") and kernel.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    )
    pid = _start(order, order_file, with_overlay=True) or _start(order, order_file, with_overlay=False)
    try:
        _tell(line, pid)
        status = _wait(pid, line, signals)
        if status is not None and not all(map(_is_janitor, _children())):
            with contextlib.suppress(OSError):
                open(in_scratch(order, "left-processes"), "w").close()
    finally:
        if adopts:
            _remove_descendants()
        else:
            _remove_group(pid)
    _tell(line, -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status))
    # A living parent kills us once it has read the scratch folder and deleted it.
    with contextlib.suppress(ConnectionError):
        while os.read(line, 64):
            pass
    _delete(order["scratch"])


def _signals_as_pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
        signal.signal(number, lambda *_: None)
    return reader


def _start(order: Order, order_file: str, *, with_overlay: bool) -> int:
    """The script's process id, or 0 if the overlay was refused: a half-built namespace cannot be left, only ended."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_script(order, order_file, writer, with_overlay=with_overlay)
    os.close(writer)
    with open(reader, "rb") as refusal:
        if refusal.read() and with_overlay:
            os.waitpid(pid, 0)
            return 0
    return pid


def _become_script(order: Order, order_file: str, refusal: int, *, with_overlay: bool) -> NoReturn:
    try:
        os.setsid()
        overlaid = overlay.mount_over(order) if with_overlay and "overlay" not in order["skip"] else []
        locked = "landlock" not in order["skip"] and landlock.confine([*order["writable"], *overlaid])
        with open(in_scratch(order, "guard.json"), "w", encoding="utf-8") as file:
            json.dump({"overlaid": overlaid, "landlock": locked}, file)
        kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        # Should memory run out between two of the parent's looks, the kernel takes the script and nothing else.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
        os.execv(order["python"], [order["python"], _ENTER, "leader", order_file])
    except Exception as error:
        os.write(refusal, b"!")
        if not with_overlay:
            print(f"windtunnel: could not start {order['python']}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _wait(pid: int, line: int, signals: int) -> int | None:
    """The script's wait status, or None if it must be stopped."""
    selector = selectors.DefaultSelector()
    for descriptor in (line, signals):
        selector.register(descriptor, selectors.EVENT_READ)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == pid:
            return status
        if ended:
            continue
        ready = [key.fd for key, _ in selector.select()]
        if line in ready or any(number in _ENDING_SIGNALS for number in os.read(signals, 4096)):
            return None


def _remove_group(pid: int) -> None:
    """Where orphans cannot be found, as on macOS. Janitors ignore SIGTERM, and so get the time to do their work."""
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            _signal(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    deadline = time.monotonic() + _JANITOR_SECONDS
    _signal(-pid, signal.SIGTERM)
    while time.monotonic() < deadline and _signal(-pid, signal.SIGCONT):
        time.sleep(0.005)
    _signal(-pid, signal.SIGKILL)


def _remove_descendants() -> None:
    spare_until = time.monotonic() + _JANITOR_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for child in _children():
                if time.monotonic() > spare_until or not _is_janitor(child):
                    _signal(child, signal.SIGKILL)
            time.sleep(0.005)


def _signal(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        os.kill(pid, number)
        return True
    return False


def _is_janitor(pid: int) -> bool:
    """Whether the process clears the others' files out of /dev/shm once they are gone, and then ends by itself."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
        return b"multiprocessing.resource_tracker" in command or b"torch_shm_manager" in command
    return False


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _tell(line: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(line, b"%d\n" % number)


def _delete(folder: str) -> None:
    import shutil  # Late, since nearly every keeper is spared this.

    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
