"""A script that starts its own ranks with `torch.multiprocessing.spawn`. The rehearsed one runs in this process."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ..gpu.gpu import VirtualGpu
from ..patches import replace


class _Finished:
    """The context of processes that have all ended."""

    processes = ()

    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def install(gpu: VirtualGpu) -> None:
    def run_own_rank(
        fn: Callable[..., Any], args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any
    ) -> _Finished | None:
        if nprocs != gpu.rank.gpus_per_node:
            option = "--gpus" if gpu.rank.world_size == gpu.rank.gpus_per_node else "--gpus-per-node"
            gpu.give_up(f"It starts {nprocs} ranks of its own on each machine. Give {option} {nprocs}.")
        fn(gpu.rank.local, *args)
        return None if join else _Finished()

    for module in (torch.multiprocessing, importlib.import_module("torch.multiprocessing.spawn")):
        replace(module, "start_processes", run_own_rank)
