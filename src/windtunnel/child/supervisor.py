"""The process between the parent and the command. It confines the command, and outlives it to remove all it started.

The parent holds the other end of a socket. It sends a byte to stop the run, and the kernel closes the socket if the
parent is killed. The supervisor sends three lines of JSON: the command's process id, its return code and
seconds once it has ended, and the names of the processes that outlived it once those are gone too.
"""

import contextlib
import json
import os
import resource
import selectors
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypedDict

from ..core.scratch import MAIN_PID_VARIABLE
from .processes import children_of, command_of, ends_by_itself, send_signal
from .sandbox import kernel

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TRACKER_SECONDS = 2
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_COULD_NOT_START = 127


class Instructions(TypedDict):
    """Written by `runtime.supervisor`."""

    command: list[str]
    scratch: str
    """Deleted here, should the parent be killed."""
    sandbox: Any
    """For `sandbox.confine`. None where the run is a real one."""
    adopts_orphans: bool
    grace_seconds: float
    """How long a command that is stopped has between SIGTERM and SIGKILL. With 0 it gets no SIGTERM."""
    linger_seconds: float
    """How long processes may outlive a command that ended well."""


def main(instructions_file: str, descriptor: str) -> None:
    with open(instructions_file, encoding="utf-8") as file:
        instructions: Instructions = json.load(file)
    line = int(descriptor)
    os.set_inheritable(line, False)
    signals = _signals_as_pipe()
    # Orphans then come to us, even those that left the session, as torchrun's ranks do.
    adopts = instructions["adopts_orphans"] and kernel.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    is_sandboxed = instructions["sandbox"] is not None
    pid = _start(instructions, with_overlay=is_sandboxed) or _start(instructions, with_overlay=False)
    statuses: dict[int, int] = {}
    try:
        _tell(line, pid)
        started = time.monotonic()
        has_ended = _wait(lambda: pid in statuses, statuses, [line, signals], None)
        _tell(
            line,
            [os.waitstatus_to_exitcode(statuses[pid]) if has_ended else -signal.SIGKILL, time.monotonic() - started],
        )
        if not has_ended and instructions["grace_seconds"] and send_signal(pid, signal.SIGTERM):
            _wait(lambda: pid in statuses, statuses, [], instructions["grace_seconds"])
        if has_ended and statuses[pid] == 0:
            _wait(lambda: not _others(), statuses, [line, signals], instructions["linger_seconds"])
        left = sorted({os.path.basename(command_of(other)[0]) for other in _others()}) if has_ended else []
    finally:
        if adopts:
            _remove_descendants()
        else:
            _remove_group(pid)
    _tell(line, left)
    # A living parent kills us once it has read the scratch folder and deleted it.
    with contextlib.suppress(ConnectionError):
        while os.read(line, 64):
            pass
    _delete(instructions["scratch"])


def _signals_as_pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
        signal.signal(number, lambda *_: None)
    return reader


def _start(instructions: Instructions, *, with_overlay: bool) -> int:
    """The command's process id, or 0 if the overlay was refused: a half-built namespace cannot be left, only ended."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _become_command(instructions, writer, with_overlay=with_overlay)
    os.close(writer)
    with open(reader, "rb") as refusal:
        if refusal.read() and with_overlay:
            os.waitpid(pid, 0)
            return 0
    return pid


def _become_command(instructions: Instructions, refusal: int, *, with_overlay: bool) -> NoReturn:
    command = instructions["command"]
    try:
        os.setsid()
        if instructions["sandbox"] is not None:
            from .sandbox.confine import confine

            confine(instructions["sandbox"], command, with_overlay=with_overlay)
            resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
            # Should memory run out between two of the parent's looks, the kernel takes the command and nothing else.
            with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
                file.write("1000")
        kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell would inherit that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, {**os.environ, MAIN_PID_VARIABLE: str(os.getpid())})
    except Exception as error:
        os.write(refusal, b"!")
        if not with_overlay:
            print(f"windtunnel: could not start {command[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(_COULD_NOT_START)


def _wait(is_done: Callable[[], bool], statuses: dict[int, int], pipes: list[int], seconds: float | None) -> bool:
    """Reap processes until it is done. False if the time runs out, or the order to stop comes through a pipe."""
    deadline = None if seconds is None else time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for descriptor in pipes:
            selector.register(descriptor, selectors.EVENT_READ)
        while True:
            with contextlib.suppress(ChildProcessError):
                while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                    statuses[reaped[0]] = reaped[1]
            if is_done():
                return True
            if deadline is not None and time.monotonic() >= deadline:
                return False
            for key, _ in selector.select(None if deadline is None else 0.01):
                if key.fd == pipes[0] or any(number in _ENDING_SIGNALS for number in os.read(key.fd, 4096)):
                    return False


def _others() -> list[int]:
    return [pid for pid in children_of(os.getpid()) if not ends_by_itself(pid)]


def _remove_group(pid: int) -> None:
    """Where orphans cannot be found, as on macOS. Resource trackers ignore SIGTERM, and so can do their work."""
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            send_signal(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    deadline = time.monotonic() + _TRACKER_SECONDS
    send_signal(-pid, signal.SIGTERM)
    while time.monotonic() < deadline and send_signal(-pid, signal.SIGCONT):
        time.sleep(0.005)
    send_signal(-pid, signal.SIGKILL)


def _remove_descendants() -> None:
    spare_until = time.monotonic() + _TRACKER_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for child in children_of(os.getpid()):
                if time.monotonic() > spare_until or not ends_by_itself(child):
                    send_signal(child, signal.SIGKILL)
            time.sleep(0.005)


def _tell(line: int, message: object) -> None:
    with contextlib.suppress(OSError):
        os.write(line, json.dumps(message).encode() + b"\n")


def _delete(folder: str) -> None:
    import shutil  # Late, since nearly every supervisor is spared this.

    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
