"""A job so small that less of a GPU would do."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import asdict

from windtunnel.analysis.advice.arithmetic import products
from windtunnel.analysis.advice.subject import Subject
from windtunnel.analysis.timing import kernel_precision
from windtunnel.core.hardware import Gpu, all_gpus, mig_slices
from windtunnel.core.results.codes import Code
from windtunnel.core.results.common import Finding, Gain
from windtunnel.core.results.fix import Fix
from windtunnel.core.trace.entries import Collective
from windtunnel.core.units.numbers import format_bytes

_SMALL_SHARE = 0.25
_HEADROOM, _MAX_SLOWDOWN, _MAX_PRICE_SHARE = 1.2, 1.25, 0.5


def smaller_card_would_do(job: Subject) -> Iterator[Finding]:
    memory, gpu = job.memory, job.gpu
    is_small = memory.fits and memory.needed_bytes < _SMALL_SHARE * memory.capacity_bytes
    if not is_small or not job.step_seconds or any(type(entry) is Collective for entry in job.in_window()):
        return
    # A calibration holds for one card, so cards are compared without it.
    plain = Gpu(**{name: value for name, value in asdict(gpu).items() if name in Gpu.__struct_fields__})
    job = job if type(gpu) is Gpu else dataclasses.replace(job, gpu=plain)
    piece = next((each for each in mig_slices(plain)[:-1] if _slowdown(job, each)), None)
    card, cost_share = _cheaper_card(job)
    if better := card or piece:
        options = [f"the cheaper {card.id}"] if card else []
        options += [f"the MIG slice {piece.id.partition(':')[2]}"] if piece else []
        yield Finding(
            code=Code.SMALLER_CARD_WOULD_DO,
            severity="info",  # The script is not at fault.
            message=f"The job needs {format_bytes(memory.needed_bytes)} and would run about as fast on "
            f"{', or on '.join(options)}.",
            fix=Fix("", f"windtunnel run --gpu {better.id} ...").making("gpu", better.id),
            gain=Gain(cost_share=cost_share) if card else None,
        )


def _cheaper_card(job: Subject) -> tuple[Gpu | None, float]:
    """The cheapest that keeps up, and the share of the cost that it saves. A bare --price is this card's alone."""
    others = dataclasses.replace(job.prices, given={name: rate for name, rate in job.prices.given.items() if name})
    if (own := job.prices.price_of(job.gpu)) and own.per_gpu_hour:
        priced = [(price.per_gpu_hour, card) for card in all_gpus() if (price := others.price_of(card))]
        for rate, card in sorted(priced, key=lambda pair: pair[0]):
            if rate <= _MAX_PRICE_SHARE * own.per_gpu_hour and (slowdown := _slowdown(job, card)):
                return card, 1 - slowdown * rate / own.per_gpu_hour
    return None, 0


def _slowdown(job: Subject, card: Gpu) -> float | None:
    """None where the card is too small or too slow, or would not take the same kernels."""
    has_flash = card.compute_capability >= (8, 0) or job.gpu.compute_capability < (8, 0)
    if card.capacity_bytes < _HEADROOM * job.memory.needed_bytes or not has_flash or not job.step_seconds:
        return None
    if any(kernel_precision(each.kernel, card) != kernel_precision(each.kernel, job.gpu) for each in products(job)):
        return None
    seconds = job.seconds_after(lambda entry: [entry], card)
    return seconds / job.step_seconds if seconds and seconds <= _MAX_SLOWDOWN * job.step_seconds else None


RULES = (smaller_card_would_do,)
