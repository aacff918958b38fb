"""From a trace and a card to the time of a steady step, and what it is made of."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import asdict

from windtunnel.analysis.timing.card import Card, Precision
from windtunnel.analysis.timing.kernels.families import UNKNOWN, KernelTime, device_seconds
from windtunnel.analysis.timing.throughput import count_inputs
from windtunnel.analysis.timing.timeline import Scale, Work, mean_step_seconds, price_steps
from windtunnel.analysis.timing.transfers import links_crossed
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.links import Interconnect, Link
from windtunnel.core.results.run import StepParts, Time, TimeShare
from windtunnel.core.trace.entries import Collective, Launch, LoaderWait
from windtunnel.core.trace.modules import without_indices
from windtunnel.core.trace.shared import Context, Kernel
from windtunnel.core.trace.trace import Trace

_MAX_SHARES = 20


def _shares_by(name_of: Callable[[Context, KernelTime], str], steps: list[list[Work]]) -> list[TimeShare]:
    """The largest first."""
    groups: defaultdict[str, list[float]] = defaultdict(list)
    for step in steps:
        for entry, time in step:
            if type(entry) is Launch:
                groups[name_of(entry.context, time)].append(time.seconds)
    shares = [
        TimeShare(name=name, seconds=sum(seconds) / len(steps), calls=len(seconds) / len(steps))
        for name, seconds in groups.items()
    ]
    return sorted(shares, key=lambda share: -share.seconds)[:_MAX_SHARES]


def _family_of(context: Context, time: KernelTime) -> str:
    return "optimizer" if context.phase == "optimizer" and not time.useful_flops else time.family


def _module_of(context: Context, time: KernelTime) -> str:
    return without_indices(context.module) or ("(optimizer)" if context.phase == "optimizer" else "")


def _phase_of(context: Context, time: KernelTime) -> str:
    return context.phase


# The range around a prediction. docs/time.md gives the errors that each factor comes from.

_KERNELS = {True: (0.9, 1.13), False: (0.75, 1.3)}
"""By whether the card was measured."""
_HOST = 0.6, 1.8
_COPIES = 0.7, 1.6
_UNKNOWN_KERNELS = 1, 20
_NVLINK, _OTHER_LINKS = (0.8, 1.4), (0.6, 3.0)


def step_range(steps: list[list[Work]], links: list[Link], *, is_measured: bool) -> tuple[float, float]:
    """The step is played with all at its fastest and at its slowest, so only what bounds it widens the range."""
    communication = _NVLINK if all(link.name == "nvlink" for link in links) else _OTHER_LINKS
    fast, slow = map(Scale, _KERNELS[is_measured], _UNKNOWN_KERNELS, _HOST, communication, _COPIES)
    return mean_step_seconds(steps, fast), mean_step_seconds(steps, slow)


_HOST_MATTERS_FROM = 0.1


def time_assumptions(time: Time) -> Iterator[str]:
    if not time.step_seconds or not time.parts:
        return
    if time.basis == "specification":
        precision = f" in {time.mfu_precision}" if time.mfu_precision else ""
        yield f"No kernels were measured on this card{precision}, so time comes from its data sheet, in a wider range."
    if time.parts.host_seconds > _HOST_MATTERS_FROM * time.step_seconds:
        yield "The host takes 10 to 130 µs an operator, as a recent server does, and no time for other Python."
    if time.links:
        yield f"All ranks keep pace, and are joined by {' and '.join(time.links)} (see --interconnect)."


_STARVED_FROM = 1.1
_FP32 = Precision("cuda-cores", "fp32")


def kernel_seconds(kernel: Kernel, gpu: Gpu) -> float:
    """A kernel's time on the device. Where the card's specification lacks a rate, a typical one stands in."""
    card = Card.of(gpu)
    return device_seconds(kernel, card) * card.time_scale


def predict_step_seconds(trace: Trace, gpu: Gpu, interconnect: Interconnect | None) -> float | None:
    """`estimate_time`'s likeliest figure alone, at a third of the work."""
    card = Card.of(gpu)
    work = (
        price_steps(trace, trace.steps.steady_spans, card, interconnect or Interconnect())
        if trace.steps.steady_spans
        else []
    )
    if not work or _lacking_rate(card, list(_flops_by_precision(work))):
        return None
    return mean_step_seconds(work, Scale()) or None


def estimate_time(trace: Trace, gpu: Gpu, *, interconnect: Interconnect | None = None) -> Time:
    if not trace.steps.steady_spans:
        return Time(unknown_because="it takes two steps to tell")
    card, interconnect = Card.of(gpu), interconnect or Interconnect()
    work = price_steps(trace, trace.steps.steady_spans, card, interconnect)
    flops = _flops_by_precision(work)
    if lacking := _lacking_rate(card, list(flops)):
        return Time(unknown_because=f"the {lacking} of {gpu.id} is not known")
    if not (step := mean_step_seconds(work, Scale())):
        return Time(unknown_because="the steps did nothing on the GPU")

    precision = max(flops, key=flops.__getitem__, default=_FP32)
    is_measured, links = card.is_measured(precision), _links(work, card, interconnect)
    parts, (tokens, samples) = _parts(work, step), count_inputs(work)
    waits = _per_step(work, lambda each: each.time.host_seconds * (type(each.entry) is LoaderWait))
    starved = mean_step_seconds(work, Scale(loader=1)) if waits else step
    unknown = (each.entry for one in work for each in one if each.time.family == UNKNOWN)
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
        by_family=_shares_by(_family_of, work),
        by_module=_shares_by(_module_of, work),
        by_phase=_shares_by(_phase_of, work),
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
    families = {each.time.family for one in steps for each in one}
    alone = mean_step_seconds(steps, Scale(communication=0)) if "communication" in families else step
    resident = mean_step_seconds(steps, Scale(communication=0, copies=0)) if "copies" in families else alone
    kernels = _per_step(steps, lambda each: each.time.seconds * (type(each.entry) is Launch))
    arithmetic = _per_step(steps, lambda each: each.time.seconds * each.time.is_arithmetic)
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
