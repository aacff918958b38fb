import csv
import random
from math import sqrt
from statistics import mean, median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from windtunnel.analysis.cost import Terms, WholeLength, cost_of_steps
from windtunnel.analysis.cost.bill import best_interval_seconds, expected_seconds, make_bill
from windtunnel.analysis.cost.pricing import PriceBook
from windtunnel.analysis.cost.terms import Charge, Delay, Extras, read_failures
from windtunnel.core.hardware import find_gpu
from windtunnel.core.results.run import Time

HOUR = 3600


@pytest.mark.parametrize(
    ("extras", "hours", "total"),
    [
        (Extras(validation=Delay(share=0.05)), 105, 2100),
        (Extras(data_stalls=Delay(seconds=2 * HOUR)), 102, 2040),
        (Extras(idle=Delay(seconds=10 * HOUR)), 100, 2200),
        (Extras(checkpoint_seconds=360, checkpoint_interval_seconds=HOUR), 109.9, 2198),
        (Extras(checkpoint_seconds=360, checkpoint_interval_seconds=200 * HOUR), 100, 2000),
        (Extras(storage=Charge(amount=3, period_seconds=HOUR), idle=Delay(share=0.1)), 100, 2200 + 330),
        (Extras(network=Charge(amount=70), discount=0.25), 100, 1570),
        (Extras(network=Charge(share=0.1), discount=0.25), 100, 1650),
        (Extras(storage=Charge(amount=500), margin=0.2), 120, 3000),
    ],
)
def test_extras_on_a_hundred_hours_of_ten_gpus_at_two(extras, hours, total):
    bill = make_bill(100 * HOUR, 10, 2.0, extras)
    assert (bill.seconds / HOUR, bill.total) == approx((hours, total))


@pytest.mark.parametrize(("stretches", "interval", "save"), [(20, 2.0, 0.2), (1, 8.0, 0.0)])
def test_restarts_match_a_simulation(stretches, interval, save):
    restart, between, chance = 0.5, 6.0, random.Random(0)

    def simulate():
        clock = 0.0
        for left in reversed(range(stretches)):
            needed = stretch = interval + (save if left else 0)
            while (failure := chance.expovariate(1 / between)) < needed:
                clock, needed = clock + failure, restart + stretch
            clock += needed
        return clock

    simulated = mean(simulate() for _ in range(200_000 // stretches // 10))
    assert expected_seconds(stretches * interval, interval, save, restart, between) == approx(simulated, rel=0.02)


@given(st.floats(1, 3000), st.floats(600, 1e6), st.sampled_from([0.5, 0.9, 1.1, 2]))
def test_no_other_interval_beats_the_best(save, between, factor):
    best = best_interval_seconds(save, between)
    assert expected_seconds(1e12, best, save, 60, between) < expected_seconds(1e12, best * factor, save, 60, between)


def test_the_best_interval_is_youngs_for_quick_saves():
    assert best_interval_seconds(1, 1e6) == approx(sqrt(2e6), rel=1e-3)


def test_typical_failures_come_faster_on_more_gpus():
    assert 54 * 24 * HOUR / read_failures("typical", None).mean_seconds_on(16384) == approx(419, rel=0.02)
    assert read_failures("8k GPU-hours", None).mean_seconds_on(1000) == 8 * HOUR
    assert read_failures("8h", None).mean_seconds_on(1000) == 8 * HOUR


def cost_of(steps, gpu="h100", **terms):
    time = Time(step_seconds=3.6, step_seconds_range=(3.0, 4.5))
    prices = PriceBook(given={"h100-sxm": 2.0})
    return cost_of_steps(time, steps and WholeLength(steps, ""), find_gpu(gpu), 8, Terms(prices, **terms))


def test_a_rehearsed_jobs_totals_carry_the_range_of_its_step():
    cost, seconds, findings = cost_of(10_000)
    assert (seconds, cost.gpu_hours, cost.total, findings) == (approx(10 * HOUR), approx(80), approx(160), [])
    assert cost.total_range == approx((160 / 1.2, 200))


def test_an_unknown_length_leaves_the_totals_null():
    cost, seconds, _ = cost_of(None)
    assert (cost.per_thousand_steps, cost.total, seconds, cost.meets_limits) == (approx(16), None, None, True)


@pytest.mark.parametrize(
    ("steps", "terms", "meets", "codes"),
    [
        (10_000, {"budget": 201}, True, []),
        (10_000, {"budget": 170}, True, ["near-limit"]),
        (10_000, {"budget": 150, "deadline_seconds": HOUR}, False, ["over-deadline", "over-budget"]),
        (10_000, {"budget": 150, "gpu": "gtx-980"}, None, ["cost-unknown"]),
        (None, {"deadline_seconds": HOUR}, None, ["cost-unknown"]),
        (None, {"extras": Extras(margin=0.1)}, True, ["cost-unknown"]),
    ],
)
def test_limits_are_met_missed_or_not_judged(steps, terms, meets, codes):
    cost, _, findings = cost_of(steps, **terms)
    assert (cost.meets_limits, [each.code for each in findings]) == (meets, codes)


def test_the_formula_against_published_runs(cli, reference_data):
    """The figures in docs/cost.md. `pytest -s` prints each run."""
    cards, ratios = {"A100-80GB": "a100-80gb", "A100-40GB": "a100-40gb", "H100-80GB": "h100", "H800": "h100"}, {}
    with (reference_data / "measurements" / "whole_runs.csv").open() as file:
        runs = [row for row in csv.DictReader(file) if row["kind"] == "run" and row["tokens_b"]]
    for row in runs:
        work = "--params", f"{row['active_params_b'] or row['params_b']}B", "--tokens", f"{row['tokens_b']}B"
        published = float(row["gpu_hours"] or int(row["gpus"]) * float(row["days"]) * 24)
        ratios[row["model"]] = cli("cost", "--json", *work, "--gpu", cards[row["gpu"]]).json["gpu_hours"] / published
    print({model: round(ratio, 2) for model, ratio in ratios.items()})
    assert (len(ratios), sum(0.35 <= 0.4 * ratio <= 0.55 for ratio in ratios.values())) == (31, 9)
    assert median(ratios.values()) == approx(0.79, abs=0.005)
