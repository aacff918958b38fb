"""No verdict may rest on what a run happened to draw."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from windtunnel.diagnose.repro.runner import FIRST_HASH_SEED, seed_that_reorders


def order_under(seed, labels):
    command = [sys.executable, "-S", "-c", "import sys; print(*set(sys.argv[1:]))", *labels]
    return subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": str(seed)}, text=True).split()


@pytest.mark.parametrize("labels", [("pos", "neg"), ("cat", "dog"), ("yes", "no"), ("spam", "ham"), ("a", "b", "c")])
def test_the_second_run_gets_a_hash_seed_that_reorders_a_small_set(labels):
    first = order_under(FIRST_HASH_SEED, labels)
    assert order_under(seed_that_reorders([first], Path(sys.executable)), labels)[0] != first[0]


def test_a_coin_that_fell_both_ways_is_never_blamed_on_a_bystander(repro, training, marked, monkeypatch):
    # Under these the coin falls 0 and 1. Were later runs to toss it again, it would fall 0 in all of them.
    entropy_seeds = iter([1, 1, 2])
    monkeypatch.setattr("windtunnel.diagnose.repro.runner.secrets.randbits", lambda _: next(entropy_seeds, 1))
    source = training("name = np.random.rand()\nx = x * (1 + (random.random() > 0.5))  # here")
    causes = repro(source, "--json").json["causes"]
    assert [(cause["kind"], cause["line"]) for cause in causes] == [("unseeded-python", marked(source))]


def test_a_missing_seed_takes_one_experiment_of_one_run(repro, training):
    outcome = repro(training(each="batch = x * random.random()"), "--json")
    assert outcome.json["runs_in_all"] == 3
    assert "Run 3: with Python's `random` seeded\n  The runs agree.\n" in outcome.stderr


def test_two_threads_finish_in_both_orders(repro, training, marked):
    source = training("""
        import threading
        order = []
        threads = [threading.Thread(target=order.append, args=[n]) for n in (1, 2)]
        [thread.start() for thread in threads]  # here
        [thread.join() for thread in threads]
        x = x * order[0]
    """)
    cause = repro(source, "--json", "--runs", "4").json["cause"]
    assert (cause["kind"], cause["line"]) == ("thread-order", marked(source))


def test_parallel_adds_are_reordered_without_changing_their_sum():
    import torch

    from windtunnel.child.probes.repro.recorder import _second_half_first

    rows, values = torch.tensor([0, 1, 0, 2]), torch.arange(8.0).view(4, 2)
    target, indices, moved, accumulate = _second_half_first(torch.zeros(3, 2), [rows], values, True)
    assert indices[0].tolist() == [0, 2, 0, 1]
    assert target.index_put(indices, moved, accumulate).tolist() == [[4, 6], [2, 3], [6, 7]]
    assert _second_half_first(target, [rows], values[0], True)[1][0] is rows  # Broadcast values stay as they are.


def test_a_real_cache_that_the_first_run_made_is_not_blamed_on_a_bystander(repro, training, marked, tmp_path):
    (tmp_path / "cache").mkdir()
    source = training("""
        started = time.time()
        if not os.path.exists("cache/noise.pt"):  # here
            torch.save(torch.rand(1), "cache/noise.pt")
        x = x * torch.rand(1)
    """)
    cause = repro(source, "--json", "--allow-write", "cache").json["cause"]
    assert (cause["kind"], cause["line"], cause["confirmed"]) == ("external-state", marked(source), False)
