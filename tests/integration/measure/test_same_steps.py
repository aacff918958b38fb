"""`run`, `measure` and `repro` take the same stretches of a script for its steps."""

import sys

import pytest

from windtunnel.core.results.measure import WARM_UP_STEPS

START = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    small, large = nn.Linear(8, 8).to(device), nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)]).to(device)
    x = torch.ones(2, 8, device=device)
"""
LOOPS = {
    # As a diffusion model's prompt is encoded before its steps.
    "forward": """
    with torch.no_grad():
        x = small(x)
        for _ in range(5):
            x = large(x)
""",
    "backward": """
    for _ in range(5):
        torch.autograd.grad(large(small(x)).sum(), list(large.parameters()))
""",
    "optimizer": """
    first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (small, large))
    for _ in range(5):
        for optimizer in (first, second):
            large(small(x)).sum().backward()
            optimizer.step()
""",
}


@pytest.mark.parametrize("kind", LOOPS)
def test_the_commands_agree(cli, warm, script, monkeypatch, kind):
    job, options = script(START + LOOPS[kind]), ("--json", "--python", sys.executable)
    run = cli("run", *options, "--gpu", "t4", "--steps", "all", job).json
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    measure = cli("measure", *options, "--steps", "20", job).json
    repro = cli("repro", *options, "--steps", "20", job).json
    assert {report["step_kind"] for report in (run, measure, repro)} == {kind}
    assert (run["steps_observed"], measure["steps_timed"] + WARM_UP_STEPS, repro["steps_observed"]) == (5, 5, 5)
