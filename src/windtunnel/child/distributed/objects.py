"""Collectives of Python objects. torch's own would read their bytes back from the GPU, one rank at a time."""

import io
import pickle
from functools import partial
from typing import Any

import torch

from ...core.trace.entries import CollectiveKind
from ...core.trace.notes import Simplification
from ..gpu.gpu import VirtualGpu
from ..patches import Function
from .group import VirtualGroup
from .joining import c10d, replace_everywhere

# Past this many bytes in all, the gathered entries are one object instead of copies of it.
_MOST_COPIED_BYTES = 1 << 20


def install(gpu: VirtualGpu) -> None:
    for function in (all_gather_object, gather_object, send_object_list):
        replace_everywhere(function.__name__, function)
    for receiver in (broadcast_object_list, scatter_object_list, recv_object_list):
        replace_everywhere(receiver.__name__, partial(receiver, gpu))
    replace_everywhere("broadcast", partial(_broadcast, c10d.broadcast))


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None, **_: Any) -> None:
    if group := _joined(group):
        content = _pack(obj)
        _record(group, "all_gather", len(content) * group.size())
        _fill(object_list, content, group.size())


def gather_object(
    obj: Any, object_gather_list: Any = None, dst: Any = None, group: Any = None, group_dst: Any = None, **_: Any
) -> None:
    if group := _joined(group):
        root, content = _group_rank(group, dst, group_dst), _pack(obj)
        c10d._validate_output_list_for_rank(group.rank(), root, object_gather_list)
        _record(group, "gather", len(content) * group.size())
        if root == group.rank():
            _fill(object_gather_list, content, group.size())


def broadcast_object_list(
    gpu: VirtualGpu, object_list: Any, src: Any = None, group: Any = None, device: Any = None, group_src: Any = None,
    **_: Any,
) -> None:  # fmt: skip
    if not (group := _joined(group)):
        return
    root = _group_rank(group, src, group_src)
    if root == group.rank():
        group.post.send("objects", None, content := _pack(list(object_list)))
    elif content := group.post.receive("objects", root, None):
        object_list[:] = pickle.loads(content)
    else:
        gpu.note(Simplification("message-not-received"))
    _record(group, "broadcast", len(content or b""), device)


def scatter_object_list(
    gpu: VirtualGpu, scatter_object_output_list: list[Any], scatter_object_input_list: Any = None, src: Any = None,
    group: Any = None, group_src: Any = None, **_: Any,
) -> None:  # fmt: skip
    if not (group := _joined(group)):
        return
    root = _group_rank(group, src, group_src)
    if root == group.rank():
        group.post.send("objects", None, content := _pack(scatter_object_input_list))
    else:
        content = _await(gpu, group, root, None)
    _record(group, "scatter", len(content))
    scatter_object_output_list[0] = pickle.loads(content)[group.rank()]


def send_object_list(
    object_list: list[Any], dst: Any = None, group: Any = None, device: Any = None, group_dst: Any = None, *_: Any,
    **__: Any,
) -> None:  # fmt: skip
    if group := _joined(group):
        peer, content = _group_rank(group, dst, group_dst), _pack(list(object_list))
        group.post.send("objects", peer, content)
        group.send([_buffer(group, len(content), device)], peer).wait()


def recv_object_list(
    gpu: VirtualGpu, object_list: list[Any], src: Any = None, group: Any = None, device: Any = None,
    group_src: Any = None, *_: Any, **__: Any,
) -> Any:  # fmt: skip
    if not (group := _joined(group)):
        return -1
    if src is None and group_src is None:
        gpu.give_up("It takes an object from whichever rank sends first, and a rehearsal cannot tell which that is.")
    peer = _group_rank(group, src, group_src)
    content = _await(gpu, group, peer, group.rank())
    group.recv([_buffer(group, len(content), device)], peer).wait()
    object_list[:] = pickle.loads(content)
    return c10d.get_global_rank(group, peer)


def _broadcast(original: Function, tensor: Any, src: Any = None, group: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Here and not in the group, since what DDP broadcasts from C++ is the same on every rank already."""
    work = original(tensor, src, group, *args, **kwargs)
    if joined := _joined(group):
        root = _group_rank(joined, src, args[1] if len(args) > 1 else kwargs.get("group_src"))
        if root == joined.rank():
            joined.post.send_numbers(tensor, None)
        else:
            joined.post.receive_numbers(tensor, root, None)
    return work


def _await(gpu: VirtualGpu, group: VirtualGroup, sender: int, receiver: int | None) -> bytes:
    content = group.post.receive("objects", sender, receiver)
    if content is None:
        rank = c10d.get_global_rank(group, sender)
        gpu.give_up(
            f"It waits for an object that rank {rank} did not send. Try --rank {rank} to see how far that gets."
        )
    return content


def _joined(group: Any) -> Any:
    """The group, or None where this rank is not in it."""
    return None if c10d._rank_not_in_group(group) else group or c10d._get_default_group()


def _group_rank(group: VirtualGroup, global_rank: int | None, group_rank: int | None) -> Any:
    if global_rank is None and group_rank is None:
        global_rank = 0
    return c10d._canonicalize_group_rank(group, global_rank, group_rank)


def _pack(value: Any) -> bytes:
    file = io.BytesIO()
    c10d._pickler(file).dump(value)
    return file.getvalue()


def _fill(objects: list[Any], content: bytes, count: int) -> None:
    shared = [pickle.loads(content)] if len(content) * count > _MOST_COPIED_BYTES else None
    for index in range(count):
        objects[index] = shared[0] if shared else pickle.loads(content)


def _buffer(group: VirtualGroup, size_bytes: int, device: Any) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=device or c10d._get_object_coll_device(group))


def _record(group: VirtualGroup, kind: CollectiveKind, size_bytes: int, device: Any = None) -> None:
    buffer = _buffer(group, size_bytes, device)
    communicator = group.communicator_for([buffer])
    communicator.run(kind, size_bytes, [buffer], [], is_async=False)
    if not buffer.is_cpu:
        communicator.block_host(f"{kind} of objects")
