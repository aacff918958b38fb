import random

import pytest
from scipy import stats

from windtunnel.core.results.seeds import SeedRun
from windtunnel.diagnose.seeds.statistics import compare, seeds_needed, summarise


def runs_of(*values):
    return [SeedRun(seed=seed, status="failed" if v is None else "ok", value=v) for seed, v in enumerate(values)]


def simulated_pairs(draw, count, shift=0.0):
    """A seed moves both settings alike, and each by a noise of its own. The differences' deviation is 1."""
    common = [draw.gauss(0, 3) for _ in range(count)]
    return [(base + draw.gauss(0, 0.5**0.5), base + draw.gauss(shift, 0.5**0.5)) for base in common]


def test_the_spread_is_the_sample_deviation_with_a_t_interval():
    spread = summarise(runs_of(1.0, 2.0, None, 3.0, 4.0, 5.0))
    assert (spread.count, spread.mean, spread.std) == (5, 3.0, pytest.approx(1.5811388))
    assert spread.interval == pytest.approx((1.0367568, 4.9632432))


def test_one_value_has_no_spread():
    spread = summarise(runs_of(None, 2.0))
    assert (spread.mean, spread.std, spread.interval) == (2.0, None, None)


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_the_comparison_agrees_with_scipys(count):
    pairs = simulated_pairs(random.Random(count), count, shift=0.5)
    firsts, seconds = zip(*pairs, strict=True)
    ours, theirs = compare(pairs), stats.ttest_rel(seconds, firsts)
    assert ours.p_value == pytest.approx(theirs.pvalue)
    assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()))


@pytest.mark.parametrize("count", [3, 5, 10])
def test_equal_settings_are_called_different_one_time_in_twenty(count):
    draw, trials = random.Random(count), 5000
    alarms = sum(compare(simulated_pairs(draw, count)).significant for _ in range(trials))
    assert alarms / trials == pytest.approx(0.05, abs=0.0093)  # Three standard errors.


def test_the_seeds_asked_for_find_the_difference_four_times_in_five():
    draw, count = random.Random(0), seeds_needed(1.0)
    found = sum(compare(simulated_pairs(draw, count, shift=1.0)).significant for _ in range(1000))
    assert found / 1000 == pytest.approx(0.80, abs=0.04)


@pytest.mark.parametrize(("effect", "count"), [(0.2, 199), (0.5, 34), (0.8, 15), (1e3, 2), (0.001, None), (0, None)])
def test_seeds_needed_are_those_of_the_power_tables(effect, count):
    assert seeds_needed(effect) == count


@pytest.mark.parametrize("pairs", [[], [(1.0, 2.0)], [(1.0, 2.0)] * 5])
def test_without_seed_noise_there_is_no_verdict(pairs):
    assert compare(pairs).significant is None


def test_a_constant_shift_is_certain_and_rounding_is_no_shift():
    values = [0.1, 0.7, 0.23]
    assert compare([(value, value + 0.1) for value in values]).p_value == 0
    assert compare([(value, value * (1 + 2e-16)) for value in values]).p_value == 1
