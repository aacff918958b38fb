"""What one rank tells another and no mirror could know: objects, and small tensors of sizes or flags.

What this rank sends is recorded. When it needs a letter that it lacks, the rehearsal ends, the parent rehearses the
sender, and this rank starts again with the sender's letters.
"""

import base64
import pickle
import zlib
from collections import Counter
from typing import Any

import torch

from ...core.trace.entries import Letter
from ..gpu.contents import known_values
from ..gpu.gpu import VirtualGpu

_MOST_NUMBERS = 256
_NUMBER_DTYPES = (torch.int64, torch.int32, torch.bool)
_MOST_LETTER_BYTES = 16 << 20


class Post:
    """One group's. Ranks are counted within it, and a receiver of None is all of them."""

    def __init__(self, gpu: VirtualGpu, ranks: list[int]) -> None:
        self._gpu, self._ranks = gpu, ranks
        self._name = f"{zlib.crc32(repr(ranks).encode()):x}"
        self._counts: Counter[str] = Counter()
        self._latest: dict[tuple[int, int], Any] = {}

    def send(self, topic: str, receiver: int | None, content: bytes) -> None:
        rank = self._gpu.rank
        key = self._next_key(topic, rank.number, receiver)
        if len(content) <= _MOST_LETTER_BYTES and key not in rank.letters:
            self._gpu.trace.add(Letter(key, rank.number, base64.b64encode(content).decode()))
        # A pipeline stage's first letter is its only one. Where more follow, the receiver will want those too.
        if key == rank.last_letter and key.endswith(" 1") and topic == "objects" and receiver is not None:
            self._gpu.give_up("It has sent what another rank waits for.")

    def receive(self, topic: str, sender: int, receiver: int | None) -> bytes | None:
        """None where the sender's rehearsal ended without sending it."""
        rank, sender = self._gpu.rank, self._ranks[sender]
        key = self._next_key(topic, sender, receiver)
        if key in rank.letters:
            return base64.b64decode(rank.letters[key])
        if sender not in rank.silent:
            self._gpu.trace.add(Letter(key, sender, None))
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
    return tensor.dtype in _NUMBER_DTYPES and 0 < tensor.numel() <= _MOST_NUMBERS
