"""The same job on each card, ranked by cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import msgspec

from windtunnel.analysis.cost import Terms
from windtunnel.core.hardware import Gpu, all_gpus, mig_slices
from windtunnel.core.hardware.catalog import listed_offers
from windtunnel.core.results.run import Candidate, RunReport
from windtunnel.rehearsal.compare.batch import BatchChoice, BatchPlanner
from windtunnel.rehearsal.compare.stage import Played, Stage
from windtunnel.rehearsal.progress import SILENT, Progress
from windtunnel.rehearsal.rehearse import Rehearsed

# Another trace moves the need a little, by its workspaces. A slice far below it is not worth a rehearsal.
_MIN_SHARE_OF_NEED = 0.8
# Another attention kernel counts other FLOPs for the same batch, but not this many fewer.
_MIN_LIKE_WORK = 0.7


@dataclass(frozen=True)
class CardComparison:
    cards: Sequence[Gpu]
    batch: BatchChoice | None = None


def rented_cards(terms: Terms) -> list[Gpu]:
    """Those that have a price, listed or given."""
    prices = terms.prices
    priced = {offer.gpu for offer in (*listed_offers(), *prices.live_offers)} | set(prices.given)
    return [card for card in all_gpus() if card.id in priced]


def add_comparison(
    report: RunReport, rehearsed: Rehearsed, comparison: CardComparison, progress: Progress = SILENT
) -> RunReport:
    """`report` is on `rehearsed`, and stays about that card."""
    stage, assumptions = Stage(rehearsed, progress), report.assumptions
    judge: Callable[[Gpu], Candidate] = partial(_on_card, stage, Played(rehearsed, report))
    if comparison.batch:
        if report.fit is None or report.fit.limited_by == "no-effect":
            return report  # The search's own finding says that the option is not the batch.
        judge = BatchPlanner(stage, Played(rehearsed, report), report.fit, comparison.batch).best_on
        assumptions = [*assumptions, *comparison.batch.assumptions]
    # The largest of each architecture first: its trace is the likeliest to hold for the others.
    cards = sorted(comparison.cards, key=lambda card: (card.compute_capability, card.capacity_bytes), reverse=True)
    candidates = []
    for number, card in enumerate(cards, start=1):
        stage.position = f"card {number} of {len(cards)}"
        candidates.append(judge(card))
    candidates.sort(key=_rank)
    best = candidates[0]
    cheapest = best.gpu if best.qualifies and best.cost.per_thousand_steps else None
    return msgspec.structs.replace(report, compare=candidates, cheapest=cheapest, assumptions=assumptions)


def _rank(candidate: Candidate) -> tuple[bool, bool, bool, bool, float, float, int]:
    """What will do comes first, cheapest first. One that fits only narrowly comes after those that surely do."""
    cost = candidate.cost
    return (
        not candidate.qualifies,
        not candidate.fits,
        not candidate.is_like_for_like,
        candidate.is_narrow,
        cost.total or cost.per_thousand_steps or inf,
        candidate.seconds,
        -candidate.capacity_bytes,
    )


def _on_card(stage: Stage, first: Played, card: Gpu) -> Candidate:
    setup = replace(first.rehearsed.setup, gpu=card)
    candidate, played = stage.play(setup)
    if played and not _is_like_for_like(first.report, played.report):
        candidate = msgspec.structs.replace(candidate, is_like_for_like=False)
    if not candidate.fits or setup.world.gpus > 1:  # NCCL does not run between MIG slices.
        return candidate
    slices = [each for each in mig_slices(setup.gpu)[:-1] if not each.id.endswith("+me")]
    likely = [each for each in slices if each.capacity_bytes >= _MIN_SHARE_OF_NEED * (candidate.needed_bytes or 0)]
    fitting = (each.id for each in likely if _surely_fits(stage.play(replace(setup, gpu=each))[0]))
    return msgspec.structs.replace(candidate, smallest_mig_slice=next(fitting, None))


def _is_like_for_like(first: RunReport, other: RunReport) -> bool:
    """A script may size its batch to the card. That is fair only where the number of steps follows."""
    flops = [each.time.flops_per_step or 0 for each in (first, other)]
    return first.cost.total_steps != other.cost.total_steps or not 0 < min(flops) < _MIN_LIKE_WORK * max(flops)


def _surely_fits(candidate: Candidate) -> bool:
    return bool(candidate.fits) and not candidate.is_narrow
