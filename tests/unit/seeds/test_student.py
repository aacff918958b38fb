import pytest
from pytest import approx
from scipy import stats

from windtunnel.diagnose.seeds.statistics import chance_above, critical_value

DEGREES = [1, 2, 4, 9, 29, 500, 9999]


@pytest.mark.parametrize("degrees", DEGREES)
def test_tails_agree_with_scipys_however_small(degrees):
    for t in (0, 0.3, 2, 5, 30, 1e3, 1e12):
        assert chance_above(t, degrees) == approx(stats.t.sf(t, degrees), rel=1e-9, abs=1e-300)


@pytest.mark.parametrize("degrees", DEGREES)
def test_critical_values_and_power_agree_with_scipys(degrees):
    t = critical_value(0.025, degrees)
    assert t == approx(stats.t.isf(0.025, degrees), rel=1e-9)
    for shift in (0.5, 2.8, 6, 17):
        assert chance_above(t, degrees, shift) == approx(stats.nct.sf(t, degrees, shift), abs=1e-7)
