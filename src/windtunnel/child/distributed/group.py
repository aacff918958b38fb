"""A process group that sends nothing. torch's own DDP, FSDP and DTensor code runs on top of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed import ReduceOp

from ...core.trace.entries import CollectiveKind
from ...core.trace.shared import Group
from ..gpu.backend import native
from ..gpu.gpu import VirtualGpu
from .backend import Backend
from .communicator import Communicator
from .mirror import Mirror
from .post import Post
from .work import Work

Tensor = torch.Tensor


class VirtualGroup(native._distributed_c10d.ProcessGroup):  # type: ignore[misc]
    """`backends` names the backend for each device type, as in {"cuda": "nccl"}."""

    def __init__(self, gpu: VirtualGpu, name: str, ranks: list[int], store: Any, backends: dict[str, str]) -> None:
        rank = ranks.index(gpu.rank.number)
        super().__init__(rank, len(ranks))
        self._store = store
        self._mirror = Mirror(gpu, len(ranks), rank)
        self.post = Post(gpu, ranks)
        self._names = {"name": "", "description": ""}
        groups = (Group(ranks, gpu.rank.gpus_per_node, backend, name) for backend in backends.values())
        shared = {group.backend: Communicator(gpu, group) for group in groups}
        self._communicators = {device: shared[backend] for device, backend in backends.items()}

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        work = self._run("all_reduce", tensors, tensors, [], opts)
        for each in tensors:
            self._mirror.reduce(each, _reduce_op(opts))
        return work

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = _listed(tensors)
        work = self._run("reduce", tensors, tensors, [], opts)
        if getattr(opts, "rootRank", opts) == self.rank():
            self._mirror.reduce(tensors[0], op or _reduce_op(opts))
        return work

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._run("broadcast", _listed(tensors), _listed(tensors), [], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        for output, source in zip(outputs, sources, strict=True):
            _check_dtypes(output, source)
            if output.numel() != source.numel() * self.size():
                raise ValueError("output tensor size must be equal to world_size times input tensor size")
            self._mirror.repeat(output, source)
        return self._run("all_gather", outputs, outputs, sources, opts)

    def allgather(self, outputs: Any, sources: Any, opts: Any = None) -> Work:
        outputs, source = outputs[0] if isinstance(outputs[0], list) else outputs, _listed(sources)[0]
        self._check_count(outputs)
        for each in outputs:
            self._mirror.repeat(each, source)
        return self._run("all_gather", outputs, outputs, [source, *self._flat_copy(outputs)], opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], sources: list[Tensor], opts: Any = None) -> Work:
        for tensors in outputs:
            for output, source in zip(tensors, sources, strict=True):
                self._mirror.repeat(output, source)
        flat = [each for tensors in outputs for each in tensors]
        return self._run("all_gather", flat, flat, sources, opts)

    def gather(self, outputs: list[list[Tensor]], sources: list[Tensor], opts: Any = None) -> Work:
        gathered = outputs[0] if outputs else []
        for each in gathered:
            self._mirror.repeat(each, sources[0])
        return self._run("gather", sources, gathered, sources, opts, times=self.size())

    def gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.gather([[output]], [source], opts)

    def scatter(self, outputs: list[Tensor], sources: list[list[Tensor]], opts: Any = None) -> Work:
        if sources:
            self._mirror.repeat(outputs[0], sources[0][self.rank()])
        else:
            self._mirror.forget(outputs[0])
        return self._run("scatter", outputs, outputs, sources[0] if sources else [], opts, times=self.size())

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        for output, source in zip(outputs, sources, strict=True):
            _check_dtypes(output, source)
            if source.numel() != output.numel() * self.size():
                raise ValueError("input tensor must be the same size as output size times world size")
            self._mirror.take(output, source)
            self._mirror.reduce(output, _reduce_op(opts))
        return self._run("reduce_scatter", sources, outputs, sources, opts)

    def reduce_scatter(self, outputs: Any, sources: Any, opts: Any = None) -> Work:
        output, sources = _listed(outputs)[0], sources[0] if isinstance(sources[0], list) else sources
        self._check_count(sources)
        self._mirror.repeat(output, sources[self.rank()])
        self._mirror.reduce(output, _reduce_op(opts))
        return self._run("reduce_scatter", sources, [output], [*sources, *self._flat_copy(sources)], opts)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_splits: list[int], splits: list[int], opts: Any = None
    ) -> Work:
        row = source.numel() // max(len(source), 1)
        self._mirror.take(
            output, source, row * (sum(splits[: self.rank()]) if splits else len(source) // self.size() * self.rank())
        )
        return self._run("all_to_all", [source], [output], [source], opts)

    def alltoall(self, outputs: list[Tensor], sources: list[Tensor], opts: Any = None) -> Work:
        for each in outputs:
            self._mirror.repeat(each, sources[self.rank()])
        return self._run("all_to_all", sources, outputs, sources, opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        self.post.send_numbers(tensors[0], peer)
        return self.communicator_for(tensors).transfer("send", tensors[0], peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        work = self.communicator_for(tensors).transfer("recv", tensors[0], peer)
        self._mirror.forget(tensors[0])
        self.post.receive_numbers(tensors[0], peer, self.rank())
        work.source = peer
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        if self.communicator_for(tensors).group.backend == "nccl":
            raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
        return self.recv(tensors, (self.rank() + 1) % self.size())

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        communicator = self._communicators.get("cpu") or self._communicators["cuda"]
        work = communicator.run("barrier", 0, [], [], is_async=False)
        if communicator.group.backend == "nccl":
            communicator.block_host("barrier")
        return work

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier()

    # Other names of the same, in one release or another.
    allreduce_coalesced = allreduce
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def getBackendName(self) -> str:
        return (self._communicators.get("cuda") or self._communicators["cpu"]).group.backend

    def getGroupName(self) -> str:
        return self._names["name"]

    def setGroupName(self, name: str) -> None:
        self._names["name"] = name

    def getGroupDesc(self) -> str:
        return self._names["description"]

    def setGroupDesc(self, description: str) -> None:
        self._names["description"] = description

    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)
    name = _get_backend_name = getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(each) for each in self._communicators]

    def _get_backend(self, device: Any) -> Backend:
        return Backend(self, self._communicator_on(torch.device(device).type).group.backend)

    def get_group_store(self) -> Any:
        return self._store

    def _end_coalescing(self, device: Any) -> Work:
        return Work([])

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    _start_coalescing = _has_hooks = _wait_for_pending_works = _set_sequence_number_for_group = _do_nothing
    _enable_collectives_timing = _add_ephemeral_timeout = set_timeout = abort = shutdown = _do_nothing

    def _run(
        self, kind: CollectiveKind, sized: list[Tensor], outputs: list[Tensor], inputs: list[Tensor], opts: Any,
        times: int = 1,
    ) -> Work:  # fmt: skip
        """The collective's size is `times` that of the tensors in `sized`."""
        communicator = self.communicator_for([*outputs, *inputs])
        size_bytes = times * sum((each._values() if each.is_sparse else each).nbytes for each in sized)
        return communicator.run(kind, size_bytes, outputs, inputs, is_async=getattr(opts, "asyncOp", True))

    def communicator_for(self, tensors: list[Tensor]) -> Communicator:
        communicator = self._communicator_on("cpu" if tensors[0].is_cpu else "cuda")
        if communicator.group.backend == "nccl" and any(each.is_cpu or each.is_sparse for each in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        return communicator

    def _communicator_on(self, device_type: str) -> Communicator:
        if device_type not in self._communicators:
            raise RuntimeError(f"No backend type associated with device type {device_type}")
        return self._communicators[device_type]

    def _check_count(self, tensors: list[Tensor]) -> None:
        if len(tensors) != self.size():
            raise ValueError(f"Expected a list of {self.size()} tensors, one for each rank, but got {len(tensors)}")

    def _flat_copy(self, tensors: list[Tensor]) -> list[Tensor]:
        """NCCL takes one buffer, so torch copies a list of equal tensors through a flat one."""
        first = tensors[0]
        is_copied = not first.is_cpu and all(each.shape == first.shape for each in tensors)
        return [first.new_empty((len(tensors), *first.shape))] if is_copied else []


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _reduce_op(opts: Any) -> Any:
    return getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)


def _check_dtypes(output: Tensor, source: Tensor) -> None:
    if output.dtype != source.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
