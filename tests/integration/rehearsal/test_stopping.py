import sys
from itertools import accumulate

from windtunnel.child.steps.finder import Sample, reason_to_stop

GIB = 1 << 30


def stop(live, peaks, sizes=None, launches=100):
    """The first step at which a run of these steps is stopped, and why."""
    turnover = list(accumulate(sizes or [GIB] * len(live)))
    highest = list(accumulate(peaks, max))
    samples = [Sample(live[n], highest[n], highest[n], turnover[n], launches * (n + 1)) for n in range(len(live))]
    reasons = ((n, reason_to_stop(samples[:n], 16 * GIB)) for n in range(1, len(samples) + 1))
    return next((each for each in reasons if each[1]), None)


def test_like_steps_are_steady_two_steps_after_their_last_peak():
    assert stop([GIB] * 9, [2 * GIB] + [3 * GIB] * 8) == (4, "steady")
    assert stop([GIB] * 9, [1, 2, 3, 4, 4, 4, 4, 4, 4]) == (6, "steady")


def test_steps_of_varied_size_are_watched_for_longer():
    sizes = [5, 3, 4, 9, 2, 3] + [1, 2, 3] * 10
    assert stop([GIB] * len(sizes), sizes, sizes) == (16, "steady")


def test_peaks_that_never_settle_use_up_the_budget():
    assert stop([GIB] * 99, range(0, 99 << 20, 1 << 20), range(1, 100)) == (60, "budget")


def test_a_leak_in_every_third_step_is_not_steady():
    live = [GIB + (n // 3 << 24) for n in range(99)]
    assert stop(live, [GIB, *live[:-1]], launches=1000)[1] in ("budget", "growth")


def test_a_trickle_is_steady_and_a_leak_is_followed():
    trickle, leak = ([GIB + n * rate for n in range(400)] for rate in (512, 1 << 20))
    assert stop(trickle, trickle) == (9, "steady")
    assert stop(leak, leak, launches=1000) == (201, "growth")


def test_a_script_too_long_for_a_trace_is_reported_as_far_as_it_got(cli, script):
    path = script("""
        import sys, torch
        sys.modules["_windtunnel.child.steps.finder"]._MAX_LAUNCHES = 100
        weight = torch.ones(1, device="cuda", requires_grad=True)
        while True:
            weight.exp().backward()
    """)
    report = cli("run", "--json", "--steps", "all", "--python", sys.executable, path).json
    assert (report["stopped_by"], report["memory"]["fits"]) == ("steps", True)
    assert 20 <= report["steps_observed"] <= 50
