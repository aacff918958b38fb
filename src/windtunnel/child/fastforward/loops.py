"""Cutting short a long loop that does not train, and allocating what its remaining turns would have piled up."""

import torch

from ...core.trace.growth import growth_per_step
from ...core.trace.notes import LoopKind, Projected
from ..gpu.gpu import VirtualGpu

_TURNS_TO_SEE_GROWTH = 7
_LAUNCHES_WORTH_SKIPPING = 5_000
_PIECES = 32


class Loop:
    def __init__(self, gpu: VirtualGpu, kind: LoopKind) -> None:
        self._gpu, self._kind = gpu, kind
        self._first_launch = gpu.launches
        self._live_bytes: list[int] = []
        self._stand_ins: list[torch.Tensor] = []

    def can_end(self, turns_left: int | None, growing_share: float = 1) -> bool:
        """Call it at the same point of each turn. `growing_share` of the turns left add memory as those seen do."""
        live = self._live_bytes
        live.append(self._gpu.memory.live_bytes)
        if self._stand_ins:
            self._stand_ins.clear()
            return True
        launches = self._gpu.launches - self._first_launch
        is_short = turns_left is not None and turns_left * launches < _LAUNCHES_WORTH_SKIPPING * len(live)
        if is_short or len(live) < _TURNS_TO_SEE_GROWTH:
            return False
        size_bytes = int(growth_per_step(live[2:]) * (turns_left or 0) * growing_share)
        self._gpu.note(Projected(self._kind, turns_left or 0, size_bytes))
        # One more turn then runs beside them, as the last one would.
        for _ in range(_PIECES if size_bytes else 0):
            self._stand_ins.append(torch.empty(size_bytes // _PIECES, dtype=torch.uint8, device=self._gpu.device))
        return not self._stand_ins
