"""What the rented machine needs besides its GPUs."""

from typing import Literal

import msgspec


class HostParts(msgspec.Struct, frozen=True, kw_only=True):
    """What holds one rank's host memory at its peak."""

    process_bytes: int = 0
    """Python, its libraries and the script's data."""
    weights_bytes: int = 0
    """Large tensors on the host: a model being built, loaded or saved, and offloaded state."""
    pinned_bytes: int = 0
    workers_bytes: int = 0
    """Private to the loaders' processes."""
    shared_bytes: int = 0


class Host(msgspec.Struct, frozen=True, kw_only=True):
    memory_bytes: int
    """For one machine, with each of its ranks taken to be like the one rehearsed. Without CUDA's own libraries."""
    running_memory_bytes: int | None
    """The same, after the first step: lower where loading the model sets the peak."""
    shared_memory_bytes: int
    """Of /dev/shm, for one machine. It is part of the memory above."""
    ranks_per_machine: int
    by_part: HostParts
    checkpoint_bytes: int | None
    """For the whole job. None where it neither saves nor trains."""
    checkpoint_basis: Literal["saved", "state"] | None
    """What the script wrote between two steps, or else the trained weights and the optimizer's state."""
    frozen_weights_bytes: int | None
    """What a checkpoint of the `state` basis adds, if it holds the frozen weights and the buffers too."""
