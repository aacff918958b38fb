"""`windtunnel run --fit` on a real script."""

import sys


def test_the_largest_batch_is_confirmed_and_the_report_is_at_that_value(cli, warm, script):
    train = script("""
        import sys
        import torch

        batch = int(sys.argv[1].removeprefix("data.batch="))
        print("batch", batch)
        weight = torch.ones(1 << 26, device="cuda", requires_grad=True)
        while True:
            (torch.ones(batch, 1 << 26, device="cuda") * weight).sum().backward()
    """)
    outcome = cli("run", "--json", "--python", sys.executable, "--gpu", "t4", "--fit=data.batch=", train)
    report, fit = outcome.json, outcome.json["fit"]
    outcomes = {trial["value"]: trial["outcome"] for trial in fit["trials"]}
    assert (outcome.status, report["largest_fit"], report["memory"]["fits"]) == (0, 26, True)
    assert (outcomes[26], outcomes[27], outcomes[fit["recommended"]]) == ("fits", "out-of-memory", "fits")
    assert len(outcomes) <= 5
    assert fit["bytes_per_sample"] == 512 << 20
    assert report["memory"]["peak_allocated_bytes"] > 26 * fit["bytes_per_sample"]
    assert "data.batch at 27: does not fit" in outcome.stderr
    assert [line for line in outcome.stderr.splitlines() if line.startswith("batch")] == ["batch 2"]


def test_an_upper_bound_needs_a_search(cli, script):
    outcome = cli("run", "--python", sys.executable, "--fit-max", "8", script("pass"))
    assert outcome.status == 2
    assert "--fit=--batch-size" in outcome.stderr
