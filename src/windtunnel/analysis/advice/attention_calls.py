"""Finds the attention in a trace: fused kernels, and matmuls around a softmax."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from windtunnel.analysis.advice.places import Site, site
from windtunnel.analysis.advice.subject import Subject
from windtunnel.core.results.advice import AttentionCall
from windtunnel.core.trace.entries import Launch
from windtunnel.core.trace.shared import Kernel, TensorSpec

_SOFTMAXES = ("_softmax", "_safe_softmax")
_PRODUCTS = ("bmm", "baddbmm")
# Masking, scaling, biases, casts and dropout stand between a softmax and its matmuls.
_MAX_KERNELS_BETWEEN = 24


@dataclass(frozen=True, eq=False)
class Unfused:
    """Attention that holds its whole matrix of scores: written by hand, or by SDPA's math backend."""

    scores: Launch
    softmax: Launch
    sites: frozenset[Site]
    """Of all that works on the scores, up to the product with the values."""
    work: list[Kernel]
    """The same, in forward."""
    dtype: str
    """As the caller gave it: the math backend casts 16 bits up."""

    @property
    def backend(self) -> str:
        return self.softmax.kernel.backend or "by-hand"

    @property
    def query(self) -> TensorSpec:
        """Of batch times heads, length and head size."""
        return self.scores.kernel.inputs[-2]

    @property
    def key_length(self) -> int:
        return self.softmax.kernel.outputs[0].shape[-1]

    def touches_scores(self, kernel: Kernel) -> bool:
        return _touches(kernel, self.softmax.kernel.outputs[0])


def is_fused_attention(kernel: Kernel) -> bool:
    return "attention" in kernel.name and "query" in kernel.arguments and kernel.backend is not None


def forward_launches(job: Subject) -> list[Launch]:
    return [each for each in job.in_window() if type(each) is Launch and each.context.phase != "backward"]


def find_unfused(job: Subject) -> list[Unfused]:
    launches = forward_launches(job)
    starts = {each: index for index, each in enumerate(launches) if each.kernel.name in _SOFTMAXES}
    return [found for index in starts.values() if (found := _around_softmax(launches, index))]


def list_attention(job: Subject) -> list[AttentionCall]:
    counts: Counter[tuple[str | None, int | None, str, tuple[tuple[str, str], ...], str]] = Counter()
    for launch, backend, dtype in _calls(job):
        if launch.context.phase == "forward":
            key = (*launch.context.source(), backend, tuple(launch.kernel.refused.items()), dtype)
            counts[key] += job.launches[launch]
    return [
        AttentionCall(
            file=file,
            line=line,
            backend=backend,
            refused=dict(refused),
            dtype=dtype,
            calls_per_step=count / len(job.window),
        )
        for (file, line, backend, refused, dtype), count in counts.most_common()
    ]


def _calls(job: Subject) -> Iterator[tuple[Launch, str, str]]:
    for launch in job.launches:
        if is_fused_attention(launch.kernel):
            yield launch, str(launch.kernel.backend), launch.kernel.arguments["query"].dtype
    for call in find_unfused(job):
        yield call.softmax, call.backend, call.dtype


def _around_softmax(launches: Sequence[Launch], index: int) -> Unfused | None:
    softmax = launches[index]
    scores = softmax.kernel.outputs[0]
    if len(scores.shape) < 3 or softmax.kernel.arguments["dim"] not in (-1, len(scores.shape) - 1):
        return None
    before = range(index - 1, max(index - _MAX_KERNELS_BETWEEN, 0) - 1, -1)
    after = range(index + 1, min(index + _MAX_KERNELS_BETWEEN, len(launches)))
    flat = [prod(scores.shape[:-2]), *scores.shape[-2:]]
    first = next((n for n in before if _is_product(launches[n]) and launches[n].kernel.outputs[0].shape == flat), None)
    last = next((n for n in after if _is_product(launches[n]) and launches[n].kernel.inputs[-2].shape == flat), None)
    if first is None or last is None:
        return None
    work = [each for each in launches[first : last + 1] if _touches(each.kernel, scores)]
    sites = frozenset(site(each.context) for each in work)
    earlier = launches[max(first - _MAX_KERNELS_BETWEEN, 0) : first]
    casts = (each.kernel for each in earlier if site(each.context) in sites)
    given = (each.arguments["src"].dtype for each in casts if each.name == "copy_" and each.backend == "math")
    dtype = next((each for each in given if each.endswith("16")), launches[first].kernel.outputs[0].dtype)
    return Unfused(launches[first], softmax, sites, [each.kernel for each in work], dtype)


def _is_product(launch: Launch) -> bool:
    return launch.kernel.name in _PRODUCTS


def _touches(kernel: Kernel, scores: TensorSpec) -> bool:
    return any(each.numel == scores.numel for each in (*kernel.inputs, *kernel.outputs))
