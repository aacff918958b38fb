"""The one place through which facts about the card and the torch build are read, so that each read is recorded."""

from typing import Any

import torch

from ...core.trace.entries import Fact
from ...core.trace.file import TraceWriter
from ...core.trace.staging import TYPICAL_SM_COUNT, Staging, threads_per_sm
from .backend import native

# The CUDA and cuDNN of each release's default Linux wheel, from PyTorch's RELEASE.md and the wheels' metadata.
# A CPU build is rehearsed as that wheel, and a newer release as the newest here.
_DEFAULT_WHEELS = {
    (2, 10): ("12.8", (9, 10, 2)),
    (2, 11): ("13.0", (9, 19, 0)),
    (2, 12): ("13.0", (9, 20, 0)),
    (2, 14): ("13.0", (9, 24, 0)),
}

TORCH_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])


class Card:
    """A trace holds for another card only where every recorded answer is the same."""

    def __init__(self, facts: dict[str, Any], trace: TraceWriter) -> None:
        self._facts = {**facts, **_describe_build()}
        self._trace = trace
        self._recorded: set[str] = set()

    def read(self, name: str) -> Any:
        if name not in self._recorded:
            self._recorded.add(name)
            self._trace.add(Fact(name, self._facts[name]))
        return self._facts[name]

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.read("compute_capability")
        return major, minor

    @property
    def sm_count(self) -> int:
        return self.read("sm_count") or TYPICAL_SM_COUNT

    @property
    def threads_per_sm(self) -> int:
        return threads_per_sm(self.capability)

    def staging_bytes(self, staging: Staging) -> int:
        """A buffer in the trace can be sized again for another SM count, so only the lack of one records the count."""
        size_bytes = staging.size_bytes(self._facts["sm_count"] or TYPICAL_SM_COUNT, self.capability)
        return size_bytes or staging.size_bytes(self.sm_count, self.capability)

    @property
    def cudnn(self) -> tuple[int, ...]:
        return tuple(self.read("cudnn_version"))


def _describe_build() -> dict[str, Any]:
    if torch.version.cuda and hasattr(native, "_cudnn"):
        cuda, cudnn = torch.version.cuda, tuple(native._cudnn.getCompileVersion())
    else:
        cuda, cudnn = _DEFAULT_WHEELS[max(release for release in _DEFAULT_WHEELS if release <= TORCH_RELEASE)]
    return {"cuda_version": cuda, "cudnn_version": cudnn}
