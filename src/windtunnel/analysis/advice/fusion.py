"""What a fused kernel would make of attention that stores its scores."""

from collections import defaultdict
from collections.abc import Iterable

from windtunnel.analysis.advice.attention_calls import Unfused
from windtunnel.analysis.advice.edits import HALVES, dense, fused_attention
from windtunnel.analysis.advice.places import Site, site
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.memory.lifetimes import Life
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Context, Kernel


class Fusion:
    def __init__(self, job: Subject, calls: Iterable[Unfused]) -> None:
        self._job = job
        self._calls: dict[Site, list[Unfused]] = defaultdict(list)
        for call in calls:
            for each in call.sites:
                self._calls[each].append(call)

    def kernels(self) -> dict[Launch, list[Kernel]]:
        """The fused kernels take the place of the softmax and its gradient, and the rest goes."""
        found = {launch: call for launch in self._job.launches if (call := self._call_of(*launch))}
        return {each: [self._fuse(call, each)] if "softmax" in each.kernel.name else [] for each, call in found.items()}

    def resize(self, life: Life) -> float:
        call = life.kernel and self._call_of(life.context, life.kernel)
        return 0 if call and life.size_bytes % call.softmax.kernel.outputs[0].numel == 0 else 1

    def _call_of(self, context: Context, kernel: Kernel) -> Unfused | None:
        return next((each for each in self._calls.get(site(context), ()) if each.touches_scores(kernel)), None)

    def _fuse(self, call: Unfused, softmax: Launch) -> Kernel:
        dtype = "float16" if lacks_bf16(self._job, call) else call.dtype
        heads, length, width = call.query.shape
        query, key = (dense([1, heads, size, width], dtype) for size in (length, call.key_length))
        backend = "flash" if _is_ampere(self._job) and dtype in HALVES else "efficient"
        return fused_attention(query, key, backend, is_backward=softmax.context.phase == "backward")


def lacks_bf16(job: Subject, call: Unfused) -> bool:
    """Whether the call is in bf16 on a card on which no fused kernel takes that."""
    return not _is_ampere(job) and call.dtype == "bfloat16"


def _is_ampere(job: Subject) -> bool:
    return job.gpu.compute_capability >= (8, 0)
