"""What the other ranks contribute: copies of the values of this one, and the messages that they were seen to send."""

import base64
import pickle
import zlib
from collections import Counter
from typing import Any

import torch
from torch.distributed import ReduceOp

from ...core.trace.entries import Message
from ..gpu.gpu import VirtualGpu
from ..gpu.host_weights import is_unmaterialized
from ..gpu.memory import buffer_of
from ..gpu.values import Typical, Values, covers_buffer, known_values

# The values that collectives return, where every other rank holds what this one holds.

# A larger tensor on the host is weights or gradients, whose values nobody reads and whose pages we leave untouched.
_MAX_HOST_BYTES = 32 << 20


class Mirror:
    def __init__(self, gpu: VirtualGpu, size: int, rank: int) -> None:
        self._gpu, self._size, self._rank = gpu, size, rank

    def reduce(self, tensor: torch.Tensor, op: Any) -> None:
        if (values := _values(tensor)) is not None:
            values.copy_(self._reduced(values, op))
        elif not tensor.is_cpu and isinstance(content := buffer_of(tensor).content, Typical):
            value = self._reduced(torch.tensor(content.value, device="cpu").to(tensor.dtype), op).item()
            buffer_of(tensor).content = Typical(value, content.is_health_check) if covers_buffer(tensor) else None

    def repeat(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Fill `target` with as many copies of `source` as it holds."""
        values = _values(source)
        if values is not None and values.numel() and target.numel() % values.numel() == 0:
            copies = values.reshape(1, -1).expand(target.numel() // values.numel(), -1)
            self._write(target, copies, source)
        else:
            self._inherit(target, source)

    def take(self, target: torch.Tensor, source: torch.Tensor, start: int | None = None) -> None:
        """Fill `target` with copies of the part of `source` that is meant for this rank."""
        values, count = _values(source), target.numel() if start is None else target.numel() // self._size
        first = self._rank * count if start is None else start
        if values is None or not count or target.numel() % count or first + count > values.numel():
            self._inherit(target, source)
        else:
            part = values.reshape(-1)[first : first + count]
            self._write(target, part.expand(target.numel() // count, -1), source)

    def forget(self, target: torch.Tensor) -> None:
        """It comes from a rank that does other work, so nothing is known of it."""
        if not target.is_cpu:
            buffer_of(target).content = None

    def _reduced(self, values: torch.Tensor, op: Any) -> torch.Tensor:
        if values.dtype is torch.bool:
            return values
        if op == ReduceOp.SUM:
            return values * self._size
        if op == ReduceOp.PRODUCT:
            return values**self._size
        return values * (self._size % 2) if op == ReduceOp.BXOR else values

    def _write(self, target: torch.Tensor, values: torch.Tensor, source: torch.Tensor) -> None:
        if target.nbytes > _MAX_HOST_BYTES:
            self.forget(target)
        elif target.is_cpu:
            target.detach().copy_(values.reshape(target.shape).clone())
        else:
            guessed = not source.is_cpu and buffer_of(source).content.guessed
            self._gpu.contents.write(target, values.reshape(target.shape).clone(), guessed=guessed)

    def _inherit(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if not target.is_cpu and not source.is_cpu and target.numel():
            content = buffer_of(source).content
            buffer_of(target).content = content if isinstance(content, Typical) and covers_buffer(target) else None


def _values(tensor: torch.Tensor) -> torch.Tensor | None:
    """On the host, and writable. They may stem from a guess."""
    if tensor.is_sparse:
        return None
    if tensor.is_cpu:
        return None if tensor.nbytes > _MAX_HOST_BYTES or is_unmaterialized(tensor) else tensor.detach()
    content = buffer_of(tensor).content
    return content.view(tensor) if isinstance(content, Values) else None


# What one rank tells another and no mirror could know: objects, and small tensors of sizes or flags.
# What this rank sends is recorded. When it needs a message that it lacks, the rehearsal ends, the parent rehearses the
# sender, and this rank starts again with the sender's messages.

_MAX_NUMBERS = 256
_NUMBER_DTYPES = (torch.int64, torch.int32, torch.bool)
_MAX_MESSAGE_BYTES = 16 << 20


class Mailbox:
    """One group's. Ranks are counted within it, and a receiver of None is all of them."""

    def __init__(self, gpu: VirtualGpu, ranks: list[int]) -> None:
        self._gpu, self._ranks = gpu, ranks
        self._name = f"{zlib.crc32(repr(ranks).encode()):x}"
        self._counts: Counter[str] = Counter()
        self._latest: dict[tuple[int, int], Any] = {}

    def send(self, topic: str, receiver: int | None, content: bytes) -> None:
        rank = self._gpu.rank
        key = self._next_key(topic, rank.number, receiver)
        if len(content) <= _MAX_MESSAGE_BYTES and key not in rank.messages:
            self._gpu.trace.add(Message(key, rank.number, base64.b64encode(content).decode()))
        # A pipeline stage's first message is its only one. Where more follow, the receiver will want those too.
        if key == rank.last_message and key.endswith(" 1") and topic == "objects" and receiver is not None:
            self._gpu.give_up("It has sent what another rank waits for.")

    def receive(self, topic: str, sender: int, receiver: int | None) -> bytes | None:
        """None where the sender's rehearsal ended without sending it."""
        rank, sender = self._gpu.rank, self._ranks[sender]
        key = self._next_key(topic, sender, receiver)
        if key in rank.messages:
            return base64.b64decode(rank.messages[key])
        if sender not in rank.silent:
            self._gpu.trace.add(Message(key, sender, None))
            self._gpu.give_up(f"It waits for a message from rank {sender}.")
        return None

    def send_numbers(self, tensor: torch.Tensor, receiver: int | None) -> None:
        if _holds_few_numbers(tensor):
            values = known_values(tensor)
            self.send("numbers", receiver, pickle.dumps(None if values is None else values.flatten().tolist()))

    def receive_numbers(self, tensor: torch.Tensor, sender: int, receiver: int | None) -> None:
        if not _holds_few_numbers(tensor):
            return
        # This rank may be watched for more steps than the sender was. Those are taken to be like the last.
        if content := self.receive("numbers", sender, receiver):
            self._latest[sender, tensor.numel()] = pickle.loads(content)
        numbers = self._latest.get((sender, tensor.numel()))
        if numbers and len(numbers) == tensor.numel():
            values = torch.tensor(numbers, device="cpu").view(tensor.shape)
            if tensor.is_cpu:
                tensor.copy_(values)
            else:
                self._gpu.contents.write(tensor, values)

    def _next_key(self, topic: str, sender: int, receiver: int | None) -> str:
        channel = f"{self._name} {topic} {sender}>{receiver}"
        self._counts[channel] += 1
        return f"{channel} {self._counts[channel]}"


def _holds_few_numbers(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _NUMBER_DTYPES and 0 < tensor.numel() <= _MAX_NUMBERS
