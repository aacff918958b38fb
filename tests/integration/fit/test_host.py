"""What the rented machine needs besides its GPUs."""

import sys
from pathlib import Path

import pytest

from windtunnel.child.gpu.host_weights import PinnedPool
from windtunnel.core.results.guard import GuardReport
from windtunnel.core.trace.entries import HostUse, Saved, StepEnds, TrainingState
from windtunnel.core.trace.trace import Trace
from windtunnel.core.world import make_world
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.ranks import assess_host
from windtunnel.render.run import describe_host
from windtunnel.runtime import ChildRun

MIB, GIB = 1 << 20, 1 << 30
STEP = StepEnds("optimizer")


def assess(*entries, gpus=1, really_taken_bytes=0):
    child = ChildRun("exited", 0, None, Path(), 1.0, really_taken_bytes, GIB, [], GuardReport())
    return assess_host(Attempt(Trace(list(entries)), child), make_world(gpus))


def test_unmaterialized_weights_pinned_buffers_loaders_and_saves_are_counted(cli, script):
    train = script("""
        import torch
        from torch import nn

        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(24))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        offloaded = torch.empty(300 << 20, dtype=torch.uint8, pin_memory=True)
        offloaded.copy_(torch.zeros(300 << 20, dtype=torch.uint8, device="cuda"))
        data = torch.utils.data.TensorDataset(torch.zeros(1, 3 << 18).expand(64, -1))
        torch.save(torch.zeros(1 << 20), "data.pt")
        for step, (batch,) in enumerate(torch.utils.data.DataLoader(data, 4, num_workers=2, pin_memory=True)):
            model(batch.cuda().view(-1, 4096)).sum().backward()
            optimizer.step()
            if step == 1:
                torch.save(model.state_dict(), __file__ + ".pt")
    """)
    host = cli("run", "--json", "--python", sys.executable, train).json["host"]
    weights, parts = 24 * 64 * MIB, host["by_part"]
    assert parts["weights_bytes"] + parts["process_bytes"] == pytest.approx(weights + 200 * MIB, abs=200 * MIB)
    pinned, shared = 512 * MIB + 6 * 16 * MIB, 4 * 12 * MIB
    assert host["running_memory_bytes"] == pytest.approx(pinned + shared + 350 * MIB, abs=250 * MIB)
    assert host["shared_memory_bytes"] == pytest.approx(shared, abs=16 * MIB)
    assert (host["checkpoint_basis"], host["checkpoint_bytes"]) == ("saved", pytest.approx(weights, rel=0.001))


def test_pinned_blocks_are_rounded_up_and_kept_for_their_size():
    pool = PinnedPool()
    for size in (5 * MIB, 7 * MIB, 9 * MIB):
        pool.hold(size)
    assert (pool.live_bytes, pool.taken_bytes) == (0, (8 + 16) * MIB)
    pool.expect([6 * MIB, 5 * MIB], copies=3)
    assert pool.taken_bytes == (6 * 8 + 16) * MIB


def test_each_rank_of_a_machine_needs_its_own_memory():
    host = assess(STEP, HostUse(GIB, 27 * GIB, 0, 0, 0), HostUse(GIB, 0, 0, GIB, GIB // 4), gpus=16)
    assert (host.memory_bytes, host.running_memory_bytes, host.shared_memory_bytes) == (224 * GIB, 18 * GIB, 2 * GIB)
    assert describe_host(host).splitlines() == [
        "over 220 GiB of RAM a machine (18 GiB once started)",
        "2 GiB of it shared: give Docker --shm-size=5g",
    ]


def test_a_passing_peak_that_only_the_supervisor_saw_counts():
    assert assess(HostUse(GIB, 0, 0, 0, 0), really_taken_bytes=3 * GIB).memory_bytes == 3 * GIB


@pytest.mark.parametrize(
    ("saves", "expected"),
    [
        ([], (3 * GIB, "state")),
        ([Saved("data.pt", 9 * GIB), STEP], (3 * GIB, "state")),
        ([STEP, Saved("losses.pt", MIB)], (3 * GIB, "state")),
        ([STEP, Saved("a", GIB), Saved("b", GIB), Saved("a", GIB), STEP, Saved("c", GIB)], (2 * GIB, "saved")),
        ([STEP, Saved(None, GIB // 8, True), Saved(None, GIB // 8, True)], (2 * GIB, "saved")),
    ],
    ids=["none", "data", "log", "files", "shards"],
)
def test_a_checkpoint_is_what_was_saved_between_steps_or_else_the_state(saves, expected):
    host = assess(*saves, STEP, TrainingState(GIB, 5 * GIB, 2 * GIB), gpus=8)
    assert (host.checkpoint_bytes, host.checkpoint_basis) == expected


def test_inference_has_no_checkpoint():
    assert assess(StepEnds("forward"), TrainingState(0, 0, 0)).checkpoint_bytes is None
