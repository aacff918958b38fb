"""Puts a collective in the trace as torch's NCCL process group would run it."""

from collections import Counter
from typing import Any

import torch

from ...core.trace.entries import Collective, CollectiveKind
from ...core.trace.shared import Group
from ..gpu.gpu import VirtualGpu
from ..gpu.memory import buffer_of, is_on_device
from .buffers import TO_EACH_PEER, peer_bytes, ring_bytes
from .work import Work


class Communicator:
    """One backend of one process group."""

    def __init__(self, gpu: VirtualGpu, group: Group) -> None:
        self._gpu = gpu
        self.group = group
        self._streams: dict[int | None, Any] = {}
        self._counts: Counter[object] = Counter()
        self._connected: set[int | str] = set()

    def run(
        self, kind: CollectiveKind, size_bytes: int, outputs: list[Any], inputs: list[Any], *, is_async: bool
    ) -> Work:
        """Since torch 2.8 a blocking call runs on the caller's stream, and only another on NCCL's own."""
        if self.group.backend != "nccl" or not is_async:
            self._add(kind, size_bytes, [*outputs, *inputs])
            return Work(outputs)
        return Work(outputs, self._add_on(self._stream(None), kind, size_bytes), [*outputs, *inputs])

    def transfer(self, kind: CollectiveKind, tensor: torch.Tensor, peer: int) -> Work:
        """A send or a receive. Each pair of ranks has a stream, which the allocator is told of."""
        if self.group.backend != "nccl":
            self._add(kind, tensor.nbytes, [tensor], peer)
            return Work([tensor])
        stream = self._stream(peer)
        self._gpu.memory.record_stream(buffer_of(tensor), stream.stream_id)
        return Work([tensor], self._add_on(stream, kind, tensor.nbytes, peer))

    def block_host(self, cause: str) -> None:
        context = self._gpu.tracker.here()
        self._gpu.sync(context, cause, stream=context.stream)

    def _stream(self, peer: int | None) -> Any:
        if peer not in self._streams:
            self._streams[peer] = torch.cuda.Stream()
        return self._streams[peer]

    def _add_on(self, stream: Any, kind: CollectiveKind, size_bytes: int, peer: int | None = None) -> Any:
        stream.wait_stream(torch.cuda.current_stream())
        with self._gpu.tracker.on_stream(stream.stream_id):
            self._add(kind, size_bytes, [], peer)
            return stream.record_event()

    def _add(self, kind: CollectiveKind, size_bytes: int, tensors: list[Any], peer: int | None = None) -> None:
        if self.group.backend != "nccl" and any(map(is_on_device, tensors)):
            self.block_host(f"{self.group.backend} {kind}")  # It goes by way of the host.
        peer = None if peer is None else self.group.ranks[peer]
        if self.group.backend == "nccl" and len(self.group.ranks) > 1:
            self._connect(kind, peer)
        channel = None if peer is None else (kind, peer)
        self._counts[channel] += 1
        context = self._gpu.tracker.here()
        self._gpu.trace.add(Collective(context, kind, size_bytes, self.group, peer, self._counts[channel]))

    def _connect(self, kind: CollectiveKind, peer: int | None) -> None:
        """NCCL makes its connections, and their buffers, when they are first used."""
        rank = self._gpu.rank
        wanted = peer if peer is not None else "peers" if kind in TO_EACH_PEER else "ring"
        if wanted in self._connected:
            return
        self._connected.add(wanted)
        has_nvlink = self._gpu.card.read("has_nvlink")
        if wanted == "ring":
            size_bytes = ring_bytes(self.group, has_nvlink=has_nvlink)
        elif peer is not None:
            size_bytes = peer_bytes(has_nvlink=has_nvlink and rank.shares_node(peer))
        else:
            neighbours = sum(map(rank.shares_node, self.group.ranks)) - 1
            size_bytes = neighbours * peer_bytes(has_nvlink=has_nvlink)
        self._gpu.memory.take_outside(size_bytes)
