"""Each other Python process that the script starts. A forked one needs nothing: it inherits all."""

from pathlib import Path

from ..sandbox.install import install_guard
from .order import import_task, in_scratch, read_order


def main(order_file: str) -> None:
    order = read_order(order_file)
    install_guard(order)
    if task := import_task(order):
        task.worker(order["settings"], Path(in_scratch(order, "task")))
