from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import find_gpu
from windtunnel.diagnose.oom import explain_readings

MIB = 2**20
SUSPECTS = ["suspect-cudnn-workspace", "suspect-different-job", "suspect-leak", "suspect-other-process"]


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("middle", [["gtx-1080-ti:24:10700MiB"], []])
def test_a_pool_explains_the_readings_but_not_the_failure(middle):
    report = explain_readings(["gtx-980:16:3800MiB", *middle, "gtx-1080-ti:25:oom"])
    assert all(reading.looks_preallocated for reading in report.readings[:-1])
    assert (report.cause.kind, report.forecasts[1].batch_at_least) == ("unknown", 44)
    assert "a pool cannot explain the failure at batch 25" in report.cause.summary
    assert codes(report) == ["preallocated-pool", "fails-too-early", *SUSPECTS]
    for setting in ("set_memory_growth", "allow_growth", "XLA_PYTHON_CLIENT_PREALLOCATE=false"):
        assert setting in report.findings[0].fix
    assert all(forecast.per_sample_bytes is None for forecast in report.forecasts)


@pytest.mark.parametrize(
    "readings", [["a100-80gb:8:60GiB", "l4:8:16.9GiB"], ["t4:8:6000MiB", "t4:32:6002MiB"], ["t4:8:14100MiB"]]
)
def test_a_share_of_the_card_or_a_reading_that_ignores_the_batch_is_a_pool(readings):
    assert codes(explain_readings(readings)) == ["preallocated-pool"]


def test_readings_near_the_top_that_rise_with_the_batch_are_true():
    report = explain_readings(["t4:60:13600MiB", "t4:64:14400MiB"])
    assert (codes(report), report.forecasts[0].per_sample_bytes, report.forecasts[0].largest_batch) == (
        [],
        200 * MIB,
        64,
    )


@given(st.integers(100, 4000), st.integers(20, 200), st.sets(st.integers(1, 32), min_size=2, max_size=4))
def test_true_readings_give_back_their_two_parts_and_the_largest_batch(fixed, per_sample, batches):
    card = find_gpu("h100")
    report = explain_readings([f"l4:{batch}:{fixed + per_sample * batch}MiB" for batch in batches], card)
    forecast = report.forecasts[1]
    assert (forecast.gpu, forecast.fixed_bytes, forecast.per_sample_bytes) == (card.id, fixed * MIB, per_sample * MIB)
    low, high = forecast.largest_batch_range
    assert high == (card.capacity_bytes - fixed * MIB) // (per_sample * MIB)
    assert 0.9 * high < low == forecast.largest_batch < high


def test_a_failure_where_the_line_puts_it_is_just_too_large_and_caps_the_range():
    report = explain_readings(["t4:8:3000MiB", "t4:16:5000MiB", "t4:52:OOM"])
    assert (report.cause.kind, codes(report), report.forecasts[0].largest_batch_range) == ("too-large", [], (49, 51))


def test_no_largest_batch_is_promised_above_a_failure():
    report = explain_readings(["t4:8:3000MiB", "t4:16:5000MiB", "t4:20:oom"])
    assert (report.cause.kind, codes(report)) == ("unknown", ["fails-too-early", *SUSPECTS])
    assert report.forecasts[0].largest_batch is None


def test_cards_that_truly_differ_each_get_their_own_line():
    report = explain_readings(["t4:8:2000MiB", "t4:16:3000MiB", "l4:8:3000MiB", "l4:16:5000MiB"])
    assert [forecast.per_sample_bytes for forecast in report.forecasts] == [125 * MIB, 250 * MIB]
    assert codes(report) == ["readings-disagree", *SUSPECTS]


@pytest.mark.parametrize("readings", [["t4:8:3GiB"], ["t4:8:oom"], ["a100-sxm-80gb:3g.40gb:8:3,5 GiB"]])
def test_one_reading_cannot_be_split(readings):
    report = explain_readings(readings)
    assert (codes(report), report.forecasts[0].largest_batch) == (["too-few-readings"], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t4:8", "three parts"),
        ("t4:0:3GiB", "whole number"),
        ("t4:8.5:3GiB", "whole number"),
        ("t4:8:3800", "lack a unit"),
        ("t4:8:lots", "not a size"),
        ("t4:8:40GiB", "more than the 14.6 GiB"),
        ("gtx-908:8:3GiB", "No GPU is called"),
    ],
)
def test_a_bad_reading_gets_a_message(text, message):
    with pytest.raises(InputError, match=message):
        explain_readings([text])


cards = st.sampled_from(["t4", "l4", "gtx-980", "h100"])
memories = st.sampled_from(["oom", "1MiB", "900MiB", "3800MiB", "11GiB", "14GiB", "", "-1", "\u00b2"])


@given(st.lists(st.builds("{}:{}:{}".format, cards, st.integers(1, 70), memories), min_size=1, max_size=4))
def test_any_readings_are_refused_or_never_promise_a_batch_that_failed(texts):
    with suppress(InputError):
        report = explain_readings(texts)
        promised = {forecast.gpu: (forecast.largest_batch_range or (0, 0))[1] for forecast in report.forecasts}
        assert all(each.used_bytes or each.batch > promised[each.gpu] for each in report.readings)
