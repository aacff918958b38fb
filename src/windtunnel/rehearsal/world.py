"""The ranks of a job, and the one that is rehearsed."""

import os
from dataclasses import dataclass, field, replace

from windtunnel.core.errors import InputError
from windtunnel.core.hardware.links import USUAL_GPUS_PER_NODE
from windtunnel.runtime import Job

MOST_GPUS = 1 << 20


@dataclass(frozen=True)
class World:
    gpus: int = 1
    gpus_per_node: int = 1
    rank: int = 0
    is_launched: bool = False
    """Whether the script is started as torchrun would start it. More than one GPU always is."""
    variables: dict[str, str] = field(default_factory=dict)
    """What the launcher's line adds to the environment."""
    rank_option: str | None = None
    """The option through which the launcher gives the script its local rank, if it does."""
    letters: dict[str, str] = field(default_factory=dict)
    """What other ranks were seen to send: see `peers`."""
    silent: tuple[int, ...] = ()
    """The ranks that have no more to send."""
    last_letter: str | None = None
    """The letter for whose sake this rank is rehearsed, if it is not the one that was asked for."""

    @property
    def nodes(self) -> int:
        return self.gpus // self.gpus_per_node

    def settings(self) -> dict[str, object]:
        """For the child's `Rank`."""
        names = ("gpus_per_node", "letters", "silent", "last_letter")
        return {"number": self.rank, "world_size": self.gpus} | {name: getattr(self, name) for name in names}

    def start(self, job: Job) -> Job:
        """The job as the launcher starts it on this rank."""
        if self.rank_option is None:
            return job
        return replace(job, arguments=(f"{self.rank_option}={self.rank % self.gpus_per_node}", *job.arguments))

    def environment(self) -> dict[str, str]:
        """What torchrun sets for this rank. No socket is opened at the address."""
        # A laptop's shell may hide its GPUs, and a server's may pick some. The rehearsal has its node's either way.
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus_per_node)))}
        if not self.is_launched:
            return self.variables | visible
        node, local_rank = divmod(self.rank, self.gpus_per_node)
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.gpus,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self.gpus_per_node,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": self.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.gpus,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} if self.gpus_per_node > 1 else {}
        return threads | self.variables | visible | {name: str(value) for name, value in variables.items()}


def make_world(
    gpus: int | None, gpus_per_node: int | None = None, rank: int = 0, *, is_launched: bool = False
) -> World:
    gpus = (gpus_per_node or 1) if gpus is None else gpus
    if not 1 <= gpus <= MOST_GPUS:
        raise InputError(f"The number of GPUs must be from 1 to {MOST_GPUS:,}, not {gpus:,}.")
    per_node = min(gpus, USUAL_GPUS_PER_NODE if gpus_per_node is None else gpus_per_node)
    if per_node < 1 or gpus % per_node:
        raise InputError(f"{gpus:,} GPUs do not fill nodes of {per_node}. Give a --gpus-per-node that divides {gpus}.")
    if not 0 <= rank < gpus:
        ranks = "one GPU has only rank 0. Give --gpus too" if gpus == 1 else f"the ranks are 0 to {gpus - 1}"
        raise InputError(f"There is no rank {rank}: {ranks}.")
    return World(gpus, per_node, rank, is_launched or gpus > 1)
