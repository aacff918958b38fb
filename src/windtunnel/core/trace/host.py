"""The entries that tell what one rank needs of its machine besides the GPU."""

from typing import NamedTuple


class HostUse(NamedTuple):
    """Written twice at the end: the peak until the first update, and the peak since. The parts do not overlap."""

    process_bytes: int
    """Really held: Python, its libraries and the script's data."""
    weights_bytes: int
    """Large tensors that the rehearsal left hollow, and a real run would hold."""
    pinned_bytes: int
    """All that the allocator of pinned memory has taken so far."""
    workers_bytes: int
    """Private to the loaders' processes."""
    shared_bytes: int
    """In /dev/shm, with every loader's queue full."""


class Saved(NamedTuple):
    """By `torch.save` or safetensors."""

    file: str | None
    """None for a stream, which may take several saves."""
    size_bytes: int
    is_shard: bool = False
    """Whether it is this rank's part of a distributed checkpoint."""


class TrainingState(NamedTuple):
    """Of the whole model, however it is sharded."""

    trained_bytes: int
    frozen_bytes: int
    """Parameters that no optimizer holds or that take no gradient, and buffers."""
    optimizer_bytes: int
