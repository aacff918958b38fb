"""Makes `init_process_group` and `new_group` give virtual groups."""

import importlib
import inspect
import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from ..gpu.gpu import VirtualGpu
from ..patches import Function, provide, replace, wrap
from .backend import Backend
from .group import VirtualGroup
from .store import LoneStore

_PLUGIN = "windtunnel"
# That of torch's default Linux wheels from 2.10 on is 2.27 or later.
_NCCL_VERSION = (2, 27, 5)
dist: Any = torch.distributed
c10d: Any = torch.distributed.distributed_c10d


def install(gpu: VirtualGpu) -> None:
    LoneStore.gpu = gpu
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    for name in ("_create_c10d_store", "FileStore"):
        replace(rendezvous, name, lambda *args, **kwargs: LoneStore())
    for name in ("TCPStore", "FileStore"):
        replace(dist, name, LoneStore)
    wrap(c10d, "_new_process_group_helper", partial(_new_group, gpu))
    replace(c10d, "_store_based_barrier", lambda *args, **kwargs: None)
    replace(c10d, "default_pg_nccl_timeout", timedelta(minutes=10))  # A CPU build has none, and warns.
    replace_everywhere("split_group", _split_group)
    replace_everywhere("is_nccl_available", lambda: True)
    provide(dist, ProcessGroupNCCL=getattr(dist, "ProcessGroupNCCL", Backend))
    replace(dist, "Logger.set_runtime_stats_and_log", set_runtime_stats_and_log)
    replace(torch.cuda, "nccl.version", lambda: _NCCL_VERSION)


def set_runtime_stats_and_log(logger: Any) -> None:
    """DDP's own would warn that it cannot time our backend."""


def replace_everywhere(name: str, function: Function) -> None:
    """Under each name by which torch has already imported it, as the device mesh has."""
    original = getattr(c10d, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
            replace(module, name, function)


def _new_group(gpu: VirtualGpu, original: Function, *args: Any, **kwargs: Any) -> Any:
    """torch keeps its books as for a third party's backend. They are then corrected to the one that was asked for."""
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    asked, device, ranks = given["backend"], given.get("device_id"), list(given["global_ranks_in_group"])
    if not ranks:
        _check_place(gpu, given["group_rank"], given["group_size"])
        ranks = list(range(given["group_size"]))
    backends = _backends_by_device(asked)

    def create(store: Any, *_: Any) -> VirtualGroup:
        return VirtualGroup(gpu, given["group_name"], ranks, store, backends)

    c10d.Backend.register_backend(_PLUGIN, create, devices=["cpu", "cuda"])
    given.update(backend=_PLUGIN, device_id=None, backend_options=None)
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, VirtualGroup):
        group.bound_device_id = device
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = ",".join(f"{kind}:{name}" for kind, name in backends.items())
    return group, store


def _backends_by_device(asked: str) -> dict[str, str]:
    if asked == c10d.Backend.UNDEFINED:
        return {"cuda": "nccl"}
    return {kind: str(name) for kind, name in c10d.BackendConfig(asked).get_device_backend_map().items()}


def _check_place(gpu: VirtualGpu, rank: int, size: int) -> None:
    if (rank, size) != (gpu.rank.number, gpu.rank.world_size):
        gpu.memory.start()  # In a process that the script started for a rank, this refuses with the better reason.
    if size < 0:
        gpu.give_up("It takes its ranks from MPI. Start it as torchrun does, with the nccl backend.")
    if size != gpu.rank.world_size:
        gpu.give_up(f"It joins a job of {size:,} ranks, and {gpu.rank.world_size:,} are rehearsed. Give --gpus {size}.")
    if rank != gpu.rank.number:
        gpu.give_up(f"It joins as rank {rank}, and rank {gpu.rank.number} is rehearsed. Give --rank {rank}.")


def _split_group(
    parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, *_: Any, group_desc: Any = None, **__: Any
) -> Any:
    parent = parent_pg or dist.group.WORLD
    everyone = dist.get_process_group_ranks(parent)
    mine = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if mine is None:
        return None
    return dist.new_group([everyone[each] for each in mine], timeout, dist.get_backend(parent), group_desc=group_desc)
