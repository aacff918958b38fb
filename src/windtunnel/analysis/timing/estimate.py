"""From a trace and a card to the time of a steady step, and what it is made of."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import asdict

from windtunnel.analysis.timing import shares
from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.families import UNKNOWN, device_seconds
from windtunnel.analysis.timing.precision import Precision
from windtunnel.analysis.timing.spread import step_range
from windtunnel.analysis.timing.throughput import count_inputs
from windtunnel.analysis.timing.timeline import Scale, mean_step_seconds
from windtunnel.analysis.timing.transfers import links_crossed
from windtunnel.analysis.timing.work import Work, price_steps
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.links import Interconnect, Link
from windtunnel.core.results.time import StepParts, Time
from windtunnel.core.trace.entries import Collective, Entry, Launch, LoaderWait
from windtunnel.core.trace.shared import Kernel
from windtunnel.core.trace.steps import Steps

_STARVED_FROM = 1.1
_FP32 = Precision("cuda-cores", "fp32")


def kernel_seconds(kernel: Kernel, gpu: Gpu) -> float:
    """On the device. Where the card's specification lacks a rate, a typical one stands in."""
    card = Card.of(gpu)
    return device_seconds(kernel, card) * card.time_scale


def predict_step_seconds(
    entries: Sequence[Entry], steps: Steps, gpu: Gpu, interconnect: Interconnect | None
) -> float | None:
    """`estimate_time`'s likeliest figure alone, at a third of the work."""
    card = Card.of(gpu)
    work = price_steps(entries, steps.steady_spans, card, interconnect or Interconnect()) if steps.steady_spans else []
    if not work or _lacking_rate(card, list(_flops_by_precision(work))):
        return None
    return mean_step_seconds(work, Scale()) or None


def estimate_time(
    entries: Sequence[Entry], steps: Steps, gpu: Gpu, *, interconnect: Interconnect | None = None
) -> Time:
    if not steps.steady_spans:
        return Time(unknown_because="it takes two steps to tell")
    card, interconnect = Card.of(gpu), interconnect or Interconnect()
    work = price_steps(entries, steps.steady_spans, card, interconnect)
    flops = _flops_by_precision(work)
    if lacking := _lacking_rate(card, list(flops)):
        return Time(unknown_because=f"the {lacking} of {gpu.id} is not known")
    if not (step := mean_step_seconds(work, Scale())):
        return Time(unknown_because="the steps did nothing on the GPU")

    precision = max(flops, key=flops.__getitem__, default=_FP32)
    is_measured, links = card.is_measured(precision), _links(work, card, interconnect)
    parts, (tokens, samples) = _parts(work, step), count_inputs(work)
    waits = _per_step(work, lambda each: each.price.host_seconds * (type(each.entry) is LoaderWait))
    starved = mean_step_seconds(work, Scale(loader=1)) if waits else step
    unknown = (each.entry for one in work for each in one if each.price.family == UNKNOWN)
    return Time(
        step_seconds=step,
        step_seconds_range=step_range(work, links, is_measured=is_measured),
        basis="measurements" if is_measured else "specification",
        bound=max(asdict(parts).items(), key=lambda part: part[1])[0].removesuffix("_seconds"),  # type: ignore[arg-type]
        parts=parts,
        mfu=sum(flops.values()) / step / peak if flops and (peak := card.peak_flops_per_second(precision)) else None,
        mfu_precision=precision.name if flops else None,
        flops_per_step=sum(flops.values()),
        tokens_per_step=tokens,
        samples_per_step=samples,
        tokens_per_second=tokens and tokens / step,
        samples_per_second=samples and samples / step,
        loader_wait_seconds=waits or None,
        starved_step_seconds=starved if starved > _STARVED_FROM * step else None,
        links=[_describe(link) for link in links],
        unknown_kernels=sorted({each.kernel.operator for each in unknown if type(each) is Launch}),
        by_family=shares.shares_by(shares.family, work),
        by_module=shares.shares_by(shares.module, work),
        by_phase=shares.shares_by(shares.phase, work),
    )


def _flops_by_precision(steps: list[list[Work]]) -> dict[Precision, float]:
    flops: defaultdict[Precision, float] = defaultdict(float)
    for step in steps:
        for entry, cost in step:
            if cost.precision and cost.useful_flops and entry.context.phase != "recompute":
                flops[cost.precision] += cost.useful_flops / len(steps)
    return flops


def _lacking_rate(card: Card, precisions: list[Precision]) -> str | None:
    if not card.gpu.bandwidth_bytes_per_second:
        return "memory bandwidth"
    return next((f"{each.name} rate" for each in (_FP32, *precisions) if not card.peak_flops_per_second(each)), None)


def _parts(steps: list[list[Work]], step: float) -> StepParts:
    """Collectives and then copies are taken away, to see what each adds. What is left beside kernels is the host."""
    families = {each.price.family for one in steps for each in one}
    alone = mean_step_seconds(steps, Scale(communication=0)) if "communication" in families else step
    resident = mean_step_seconds(steps, Scale(communication=0, copies=0)) if "copies" in families else alone
    kernels = _per_step(steps, lambda each: each.price.seconds * (type(each.entry) is Launch))
    arithmetic = _per_step(steps, lambda each: each.price.seconds * each.price.is_arithmetic)
    return StepParts(
        arithmetic_seconds=arithmetic,
        memory_seconds=max(kernels - arithmetic, 0),
        host_seconds=max(resident - kernels, 0),
        communication_seconds=max(step - alone, 0),
        copies_seconds=max(alone - resident, 0),
    )


def _per_step(steps: list[list[Work]], seconds: Callable[[Work], float]) -> float:
    return sum(seconds(each) for step in steps for each in step) / len(steps)


def _links(steps: list[list[Work]], card: Card, interconnect: Interconnect) -> list[Link]:
    collectives = {(each.group, each.peer): each for step in steps for each, _ in step if type(each) is Collective}
    return list(
        dict.fromkeys(link for each in collectives.values() for link in links_crossed(each, card, interconnect))
    )


def _describe(link: Link) -> str:
    return f"{link.name} at {link.bytes_per_second / 1e9:,.3g} GB/s a {'GPU' if link.is_per_gpu else 'node'}"
