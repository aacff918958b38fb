"""For one card, the count and the batch that cost the least, with the accumulation that keeps a global batch."""

from dataclasses import dataclass, replace
from functools import cache
from math import inf, isqrt

import msgspec

from windtunnel.analysis.cost import Length, cost_of_steps
from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu
from windtunnel.core.results.cost import Cost
from windtunnel.core.results.run import Candidate, Fit
from windtunnel.core.trace.entries import Collective
from windtunnel.core.world import World
from windtunnel.rehearsal.attempt import Setup
from windtunnel.rehearsal.compare.accumulation import accumulated_time, unseen_gradient_bytes
from windtunnel.rehearsal.compare.stage import Played, Stage
from windtunnel.rehearsal.fit.option import Varied
from windtunnel.rehearsal.length import UnknownLengthError, find_length, micro_batches_per_step

_OWN_BATCHES = "The option of --fit is the batch of one GPU, and every GPU has a batch of its own."
_ACCUMULATED = (
    "Accumulation is worked out, not rehearsed: each micro-batch repeats all of a step but the optimizer's update, "
    "and the gradients stay in memory. The script must be set to accumulate."
)
_UNEQUAL = (
    "Each card has the largest power of two that leaves 5% of it free. A larger batch makes fewer updates, and so "
    "trains differently: --global-batch keeps the training the same on all."
)
_MAX_BATCH = 10**9
# A plan is to be run as it stands, so it keeps clear of the margin that our error could use up.
_FREE_SHARE = 0.05


@dataclass(frozen=True)
class BatchChoice:
    size: int | None
    """The global batch. None leaves it free."""
    varied: Varied
    """The script's arguments, with gaps for the micro-batch."""
    most_micro_batch: int | None = None

    def __post_init__(self) -> None:
        if (self.size or 0) > _MAX_BATCH:
            raise InputError(f"--global-batch: at most {_MAX_BATCH:,}. It counts samples, as --fit's option does.")

    @property
    def assumptions(self) -> tuple[str, str]:
        return _OWN_BATCHES, _ACCUMULATED if self.size else _UNEQUAL


class BatchPlanner:
    def __init__(self, stage: Stage, first: Played, fit: Fit, batch: BatchChoice) -> None:
        self._stage, self._setup, self._fit, self._batch = stage, first.rehearsed.setup, fit, batch
        self._is_sharded = any(each.operation == "reduce_scatter" for each in first.rehearsed.seen.all(Collective))
        if batch.size is None:
            _check_length(first)

    def best_on(self, gpu: Gpu) -> Candidate:
        """More GPUs cost no less, unless they shard the model and so make room for a larger micro-batch."""
        plan_for = cache(lambda number: self._plan(replace(self._setup, gpu=gpu, world=worlds[number])))
        deadline, worlds = self._setup.terms.deadline_seconds, self._worlds()
        plans = [plan_for(0)]
        # ZeRO-1 and ZeRO-2 shard with collectives that look like DDP's, so only the largest count can tell.
        is_sharded = self._is_sharded or (not plans[0].fits and plan_for(len(worlds) - 1).fits)
        for number, world in enumerate(worlds[1:], start=1):
            last = plans[-1]
            if not is_sharded:
                if not (last.fits and deadline and (last.total_seconds or 0) > deadline):
                    break
                if world != worlds[-1] and (last.total_seconds or 0) * last.gpu_count / world.gpus > deadline:
                    continue  # Too slow even if it scaled perfectly.
            plans.append(plan_for(number))
        if qualified := [each for each in plans if each.qualifies]:
            return min(
                qualified, key=lambda each: (each.is_narrow, each.cost.total or each.cost.per_thousand_steps or inf)
            )
        return next((each for each in reversed(plans) if each.fits), plans[-1])

    def _worlds(self) -> list[World]:
        """Powers of two up to --gpus, and that number itself, where they divide the batch and fill their nodes."""
        most = self._setup.world
        counts = sorted({most.gpus, *(1 << n for n in range(most.gpus.bit_length()))})
        return [
            most if count == most.gpus else most.recounted(count)
            for count in counts
            if (self._batch.size or 0) % count == 0 and count % min(count, most.gpus_per_node) == 0
        ]

    def _plan(self, setup: Setup) -> Candidate:
        """The largest micro-batch that fits: from the search's forecast, up while it fits or down until it does."""
        share = self._batch.size and self._batch.size // setup.world.gpus
        sizes = self._sizes(share)
        if setup.world == self._setup.world:  # The search has seen what is too much.
            room = _room(setup.gpu.capacity_bytes)
            too_many = min((each.value for each in self._fit.trials if (each.needed_bytes or 0) > room), default=inf)
            sizes = [each for each in sizes if each < too_many] or sizes[:1]
        index = max(sum(self._forecast_bytes(each) <= _room(setup.gpu.capacity_bytes) for each in sizes) - 1, 0)
        plan = self._try(setup, sizes[index], share)
        if not _has_room(plan):
            while index and not _has_room(plan):
                index -= 1
                plan = self._try(setup, sizes[index], share)
            return plan
        for size in sizes[index + 1 :]:
            growth = (self._fit.bytes_per_sample or 0) * (size - (plan.micro_batch or 0))
            is_too_large = (plan.needed_bytes or 0) + growth > setup.gpu.capacity_bytes
            if is_too_large or not _has_room(larger := self._try(setup, size, share)):
                break
            plan = larger
        return plan

    def _sizes(self, share: int | None) -> list[int]:
        most = self._batch.most_micro_batch or _MAX_BATCH
        if share:
            return [each for each in _divisors(share) if each <= most]
        if self._fit.limited_by in ("levels-off", "failure"):  # It is the script or its data that allows no more.
            most = self._fit.reported_value
        return [1 << power for power in range(most.bit_length())]

    def _forecast_bytes(self, micro_batch: int) -> float:
        fixed, per_sample = self._fit.fixed_bytes, self._fit.bytes_per_sample
        if fixed is None or per_sample is None:
            return 0 if micro_batch <= self._fit.reported_value else inf
        return fixed + per_sample * micro_batch

    def _try(self, setup: Setup, micro_batch: int, share: int | None) -> Candidate:
        setup = replace(setup, job=self._batch.varied.at(micro_batch))
        count = f" x {setup.world.gpus}" if setup.world.gpus > 1 else ""
        candidate, played = self._stage.play(setup, f"{count} at batch {micro_batch:,}")
        accumulation = share and share // micro_batch
        candidate = msgspec.structs.replace(candidate, micro_batch=micro_batch, accumulation_steps=accumulation)
        if not played or not candidate.fits:
            return candidate
        if not played.report.steps_observed:
            return msgspec.structs.replace(_ruled_out(candidate), fits=None, error="The script took no step.")
        needed = (candidate.needed_bytes or 0) + (unseen_gradient_bytes(played) if (accumulation or 1) > 1 else 0)
        is_narrow = candidate.is_narrow or needed > _room(setup.gpu.capacity_bytes)
        candidate = msgspec.structs.replace(candidate, needed_bytes=needed, is_narrow=is_narrow)
        if needed > setup.gpu.capacity_bytes:
            return _ruled_out(candidate)
        return _accumulated(candidate, played, accumulation) if accumulation else candidate


def _check_length(first: Played) -> None:
    """Steps of different batches do different work, so only whole runs can be ranked."""
    report, rehearsed = first.report, first.rehearsed
    try:
        if report.time.step_seconds:
            find_length(rehearsed.seen, report.time, report.gpu_count, rehearsed.setup.terms.length)
    except UnknownLengthError as error:
        raise InputError(f"The length cannot be turned into steps: {error}. Give --global-batch.") from None


def _ruled_out(candidate: Candidate) -> Candidate:
    unknown = dict.fromkeys(("step_seconds", "step_seconds_range", "total_seconds"))
    return msgspec.structs.replace(candidate, fits=False, cost=Cost(), **unknown)


def _accumulated(candidate: Candidate, played: Played, accumulation: int) -> Candidate:
    setup, seen = played.rehearsed.setup, played.rehearsed.seen
    factor = accumulation / micro_batches_per_step(seen)
    given, time = setup.terms.length, accumulated_time(played, factor)
    try:  # The script's own length was worked out for another batch.
        length = None if given == Length() else find_length(seen, played.report.time, setup.world.gpus, given, factor)
    except UnknownLengthError:
        length = None
    costed = cost_of_steps(time, length, setup.gpu, setup.world.gpus, setup.terms)
    return msgspec.structs.replace(
        candidate,
        step_seconds=time.step_seconds,
        step_seconds_range=time.step_seconds_range,
        total_seconds=costed.total_seconds,
        cost=costed.cost,
    )


def _room(capacity_bytes: int) -> float:
    return capacity_bytes * (1 - _FREE_SHARE)


def _has_room(plan: Candidate) -> bool:
    return bool(plan.fits) and (plan.needed_bytes or 0) <= _room(plan.capacity_bytes)


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
