"""The report of `windtunnel cost`."""

from collections.abc import Iterator
from dataclasses import replace
from math import isfinite

import msgspec

from windtunnel.analysis.cost.doubts import doubts
from windtunnel.analysis.cost.formula import FLOPS_PER_PARAMETER_AND_TOKEN, Answer, Formula
from windtunnel.analysis.cost.limits import judge
from windtunnel.analysis.cost.pricing import describe_price
from windtunnel.analysis.cost.question import DEFAULT_MFU, Question
from windtunnel.analysis.cost.terms import Extras
from windtunnel.core.results.common import Finding
from windtunnel.core.results.cost import CostReport, Price, Scenario, Unknown
from windtunnel.core.units.counts import format_count, format_share

_USUAL_MFUS = (0.35, 0.4, 0.45, 0.5, 0.55)


def estimate(question: Question) -> CostReport:
    terms, price = question.terms, question.terms.prices.price_of(question.gpu)
    formula = Formula(
        question.peak_tflops, question.mfu, price.per_gpu_hour if price else None, terms, question.least_gpus
    )
    answer = formula.solve(question.flops, question.gpu_count)
    verdicts = list(_verdicts(question, formula, answer))
    bill = answer.bill if answer and isfinite(answer.bill.seconds) else None
    flops, gpu_count = answer[:2] if answer else (question.flops, question.gpu_count)
    return CostReport(
        findings=[*verdicts, *doubts(question, gpu_count)],
        total_seconds=bill.seconds if bill else None,
        gpu_hours=bill.gpu_hours if bill else None,
        total=bill.total if bill else None,
        total_by_provider=_by_provider(formula, answer, price) if answer and bill else None,
        currency=terms.prices.currency,
        solved_for=list(_unknowns(question)),
        flops=flops,
        params=question.params or _other_factor(flops, question.tokens),
        tokens=question.tokens or _other_factor(flops, question.params),
        gpu=question.gpu.id if question.gpu else None,
        gpu_count=gpu_count,
        precision=question.precision,
        peak_tflops=question.peak_tflops,
        mfu=question.mfu,
        price=price,
        lines=bill.lines if bill else [],
        best_checkpoint_interval_seconds=bill.best_checkpoint_interval_seconds if bill else None,
        meets_limits=all(each.severity != "error" for each in verdicts),
        by_mfu=[_scenario(question, replace(formula, mfu=mfu)) for mfu in sorted({*_USUAL_MFUS, question.mfu})],
        assumptions=list(_assumptions(question, price)),
    )


def _by_provider(formula: Formula, answer: Answer, price: Price | None) -> tuple[float, float] | None:
    if not price or not price.per_gpu_hour_range or len(set(price.per_gpu_hour_range)) == 1:
        return None
    formulas = (replace(formula, per_gpu_hour=rate) for rate in price.per_gpu_hour_range)
    low, high = (each.bill(answer.flops, answer.gpu_count).total or 0 for each in formulas)
    return low, high


def _unknowns(question: Question) -> Iterator[Unknown]:
    if question.gpu_count is None:
        yield "gpu_count"
    if question.flops is None:
        yield "flops"
        if question.params or question.tokens:
            yield "tokens" if question.params else "params"


def _other_factor(flops: float | None, factor: float | None) -> float | None:
    return flops / (FLOPS_PER_PARAMETER_AND_TOKEN * factor) if flops and factor else None


def _scenario(question: Question, formula: Formula) -> Scenario:
    answer = formula.solve(question.flops, question.gpu_count)
    if answer is None or not isfinite(answer.bill.seconds):
        return Scenario(mfu=formula.mfu)
    flops, gpu_count, bill = answer
    return Scenario(mfu=formula.mfu, gpu_count=gpu_count, flops=flops, total_seconds=bill.seconds, total=bill.total)


def _verdicts(question: Question, formula: Formula, answer: Answer | None) -> Iterator[Finding]:
    if answer is None:
        unmet = "No number of GPUs meets the limits" if question.gpu_count is None else "No training fits the limits"
        yield Finding(code="no-solution", severity="error", message=f"{unmet}.", fix="Loosen them, or cut the extras.")
        return
    for finding in judge(answer.bill, question.terms):
        yield msgspec.structs.replace(finding, fix=finding.fix or _fix(finding, question, formula, answer))


def _fix(finding: Finding, question: Question, formula: Formula, answer: Answer) -> str | None:
    if finding.code == "over-deadline":
        enough = formula.solve(answer.flops, None)
        return f"{enough.gpu_count:,} GPUs would meet it." if enough else "No number of GPUs would meet it."
    if finding.code == "over-budget" and (flops := formula.most_flops(answer.gpu_count, budget=question.terms.budget)):
        tokens = _other_factor(flops, question.params)
        work = f"{format_count(tokens)} tokens" if tokens else f"{format_count(flops)} FLOPs"
        return f"The budget buys {work}, {format_share(flops / answer.flops)} of the job."
    return None


def _assumptions(question: Question, price: Price | None) -> Iterator[str]:
    prices = question.terms.prices
    if price and price.sources:
        yield describe_price(price, prices.currency)
    elif not price:
        yield f"There is no price, since {prices.why_none(question.gpu)}. Give --price."
    if question.params or question.tokens:
        yield "A token takes 6 FLOPs for each active parameter. Attention over a long context adds to that."
    yield "The utilisation holds on any number of GPUs. `windtunnel run` works it out from a script."
    if question.gpu_count is None and question.least_gpus > 1:
        yield f"Fewer than {question.least_gpus:,} GPUs cannot hold the model and Adam's state."
    if question.terms.extras == Extras():
        yield "Nothing but training is counted. --help lists checkpoints, restarts and the other extras."
    if question.mfu == DEFAULT_MFU and question.params:
        yield "The formula is more often low than high: the median of 31 published runs took a quarter longer."
