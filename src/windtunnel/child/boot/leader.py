"""The main child: puts the guard in force, then hands the script to the task."""

import faulthandler
import fcntl
import os
import signal
import sys
from functools import partial
from pathlib import Path

from ..ending import print_traceback
from ..sandbox.install import install_guard
from ..script import run_script
from .order import ORDER_VARIABLE, Order, import_task, in_scratch, read_order

_BOOT = Path(__file__).parent


def main(order_file: str) -> None:
    order = read_order(order_file)
    _report_stacks_to(in_scratch(order, "stack"))
    os.environ[ORDER_VARIABLE] = order_file
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_site_folder(order), os.environ.get("PYTHONPATH")]))
    sys.orig_argv.pop()
    sys.excepthook = lambda _kind, error, _trace: print_traceback(error)
    install_guard(order)
    run = partial(run_script, order["script"], order["module"], order["arguments"])
    if task := import_task(order):
        task.main(order["settings"], Path(in_scratch(order, "task")), run)
    else:
        run()


def _site_folder(order: Order) -> str:
    """PYTHONPATH cannot name a folder that has a colon in its path."""
    if os.pathsep not in str(_BOOT):
        return str(_BOOT / "site")
    os.symlink(_BOOT / "site", link := in_scratch(order, "site"))
    return link


def _report_stacks_to(file: str) -> None:
    """On a crash, and when the parent asks. It asks with SIGURG, which harms no process that has lost the handler."""
    # A high number, which is not given out again if the script closes every descriptor.
    number = min(os.sysconf("SC_OPEN_MAX"), 1024) - 1
    with open(file, "ab") as opened:
        descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, number)
    faulthandler.enable(descriptor)
    faulthandler.register(signal.SIGURG, descriptor)
    os.register_at_fork(after_in_child=faulthandler.disable)
