"""From the time that training alone takes to a bill, with a line for each extra."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, isfinite

from windtunnel.analysis.cost.restarts import best_interval_seconds, count_saves, expected_seconds
from windtunnel.analysis.cost.terms import Charge, Delay, Extras
from windtunnel.core.results.cost import Line, LineName
from windtunnel.core.units.counts import format_count, format_share
from windtunnel.core.units.numbers import format_seconds

Stretch = tuple[LineName, str, float]
"""A line's name and detail, and for how many seconds it holds the GPUs."""


@dataclass(frozen=True)
class Bill:
    lines: list[Line]
    best_checkpoint_interval_seconds: float | None = None

    @property
    def seconds(self) -> float:
        """Infinite where failures come faster than the job can get past them."""
        return sum(line.seconds for line in self.lines)

    @property
    def gpu_hours(self) -> float:
        return sum(line.gpu_hours for line in self.lines)

    @property
    def total(self) -> float | None:
        return None if self.lines[0].amount is None else sum(line.amount or 0 for line in self.lines)


def make_bill(training_seconds: float, gpu_count: int, per_gpu_hour: float | None, extras: Extras) -> Bill:
    def rent(name: LineName, detail: str, seconds: float) -> Line:
        hours = seconds * gpu_count / 3600
        amount = None if per_gpu_hour is None else hours * per_gpu_hour
        return Line(name=name, detail=detail, seconds=0 if name == "idle" else seconds, gpu_hours=hours, amount=amount)

    best = None
    if extras.failures and extras.checkpoint_seconds:
        best = best_interval_seconds(extras.checkpoint_seconds, extras.failures.mean_seconds_on(gpu_count))
    stretches: list[Stretch] = [("training", "", training_seconds)]
    stretches += _delay("data-stalls", extras.data_stalls, training_seconds)
    stretches += _delay("validation", extras.validation, training_seconds)
    stretches += _interruptions(sum(each[2] for each in stretches), gpu_count, extras, best)
    stretches += _delay("idle", extras.idle, training_seconds)
    bill = Bill([rent(*each) for each in stretches], best)
    if not isfinite(bill.seconds):
        return bill
    bill = Bill([*bill.lines, *_charges(bill.total, sum(each[2] for each in stretches), extras)], best)
    return Bill([*bill.lines, _margin(bill, extras.margin)], best) if extras.margin else bill


def _delay(name: LineName, delay: Delay | None, training_seconds: float) -> Iterator[Stretch]:
    if delay:
        given = f"{format_share(delay.share)} of training" if delay.share else f"{format_seconds(delay.seconds)} in all"
        yield name, given, delay.seconds + delay.share * training_seconds


def _interruptions(work_seconds: float, gpu_count: int, extras: Extras, best: float | None) -> Iterator[Stretch]:
    save, interval = extras.checkpoint_seconds or 0.0, extras.checkpoint_interval_seconds or best or inf
    saving = save * count_saves(work_seconds, interval)
    if save:
        detail = f"{format_seconds(save)} every {format_seconds(interval)}"
        if best:
            detail += " (the best interval)" if interval == best else f" (best: every {format_seconds(best)})"
        yield "checkpoints", detail, saving
    if failures := extras.failures:
        mean = failures.mean_seconds_on(gpu_count)
        total = expected_seconds(work_seconds, interval, save, failures.restart_seconds, mean)
        lost = "the work since a checkpoint" if interval < work_seconds else "all work so far"
        detail = f"about {format_count(float(f'{total / mean:.2g}'))}, one every {format_seconds(mean)}: each takes "
        detail += f"{format_seconds(failures.restart_seconds)} and loses {lost}"
        yield "restarts", detail, max(total - work_seconds - saving, 0.0)


def _charges(rent: float | None, held_seconds: float, extras: Extras) -> Iterator[Line]:
    if extras.discount:
        amount = None if rent is None else -rent * extras.discount
        yield Line(name="discount", detail=f"{format_share(extras.discount)} off the GPUs", amount=amount)
        rent = rent and rent * (1 - extras.discount)
    if extras.storage:
        yield _charge("storage", extras.storage, rent, held_seconds)
    if extras.network:
        yield _charge("network", extras.network, rent, held_seconds)


def _charge(name: LineName, charge: Charge, rent: float | None, held_seconds: float) -> Line:
    if charge.share:
        return Line(name=name, detail=f"{format_share(charge.share)} of the GPUs", amount=rent and rent * charge.share)
    if charge.period_seconds:
        amount = charge.amount * held_seconds / charge.period_seconds
        return Line(name=name, detail=f"for {format_seconds(held_seconds)}", amount=amount)
    return Line(name=name, detail="once", amount=charge.amount)


def _margin(bill: Bill, share: float) -> Line:
    return Line(
        name="margin",
        detail=f"{format_share(share)} on all the above",
        seconds=bill.seconds * share,
        gpu_hours=bill.gpu_hours * share,
        amount=bill.total and bill.total * share,
    )
