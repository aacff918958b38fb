"""The usual slips in a back-of-the-envelope estimate."""

from collections.abc import Iterator
from math import isclose

from windtunnel.analysis.cost.pricing import misplaced_prices
from windtunnel.analysis.cost.question import DEFAULT_MFU, Question
from windtunnel.core.hardware import all_gpus
from windtunnel.core.results.common import Finding
from windtunnel.core.units.counts import format_count, format_share
from windtunnel.core.units.numbers import format_bytes

_HIGHEST_LIKELY_MFU = 0.65
_SURELY_TOO_FEW = 10_000


def doubts(question: Question, gpu_count: int | None) -> Iterator[Finding]:
    yield from _sparse_peak(question)
    yield from misplaced_prices(question.terms.prices, [question.gpu] if question.gpu else [])
    if question.mfu > _HIGHEST_LIKELY_MFU:
        yield Finding(
            code="mfu-unlikely",
            severity="warning",
            message=f"{format_share(question.mfu)} is more than well-tuned large runs report, which is 35 to 55%. "
            "The utilisation in nvidia-smi is another figure: the share of time in which any kernel runs.",
            fix="`windtunnel run` works it out from your script.",
        )
    elif question.precision == "fp8" and question.mfu >= DEFAULT_MFU:
        yield Finding(
            code="mfu-unlikely",
            severity="warning",
            message=f"{format_share(question.mfu)} of the fp8 peak is {format_share(2 * question.mfu)} of the bf16 "
            "one. Only the matrix products get faster in fp8, so a run does not become twice as fast.",
            fix="Give the --mfu that you have seen in fp8, or leave out --precision for a safe figure.",
        )
    for option, count in (("--params", question.params), ("--tokens", question.tokens)):
        if count and count < _SURELY_TOO_FEW:
            message = f"{option} is {count:,.0f}, not millions or billions."
            yield Finding(code="count-unlikely", severity="warning", message=message, fix="Add M, B or T, as in 7B.")
    if question.gpu and gpu_count and question.least_gpus > gpu_count:
        yield Finding(
            code="too-few-gpus",
            severity="warning",
            message=f"With Adam, {format_count(question.params or 0)} parameters take "
            f"{format_bytes(question.state_bytes)} before any activation. "
            f"That needs at least {question.least_gpus:,} of {question.gpu.id}.",
            fix="Raise --gpus. `windtunnel run` says whether a script fits.",
        )


def _sparse_peak(question: Question) -> Iterator[Finding]:
    """Data sheets lead with a rate for sparse matrices, twice the one that training can use."""
    if question.precision:
        return
    cards = [question.gpu] if question.gpu else all_gpus()
    dense = {rate: card for card in reversed(cards) if (rate := card.tflops.get("bf16"))}
    if any(isclose(question.peak_tflops, rate, rel_tol=0.005) for rate in dense):
        return
    if rate := next((rate for rate in dense if isclose(question.peak_tflops, 2 * rate, rel_tol=0.001)), None):
        yield Finding(
            code="sparse-peak",
            severity="warning",
            message=f"{question.peak_tflops:,g} TFLOP/s is what the data sheet of {dense[rate].id} gives for bf16 with "
            f"sparsity, which training does not use. Its dense rate is {rate:,g}.",
            fix=f"Unless you train in fp8, give --peak-tflops {rate:g}.",
        )
