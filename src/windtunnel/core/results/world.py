"""The rehearsed rank of a job on many GPUs, and what it exchanges with the others."""

import msgspec


class Traffic(msgspec.Struct, frozen=True, kw_only=True):
    """The collectives of one kind and group size in the last step that was seen."""

    operation: str
    backend: str
    group_size: int
    node_count: int
    count: int
    size_bytes: int
    """Their sum, each counted as its whole tensor, gathered."""


class Ranks(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    """The one that was rehearsed. Memory figures are its own."""
    gpus_per_node: int
    collectives: list[Traffic]
    """Largest first."""
