"""The CUDA path of `measure`, with the virtual GPU standing in for a real one."""

import json
from types import SimpleNamespace

import pytest
import torch

from windtunnel.child.probes import measure


def test_steps_are_timed_by_events_and_peaks_outlast_a_reset(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "stop_command", lambda _: gpu.give_up("left"))
    monkeypatch.setattr(measure, "begin_training", lambda _: None)
    measure.Stopwatch({"steps": 4, "count_flops": True}, SimpleNamespace(task=tmp_path)).attach(torch)
    torch.empty(1 << 28, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    model, scaler = torch.nn.Linear(8, 8, bias=False).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(gpu.GaveUp, match="left"):
        for _ in range(9):
            scaler.scale(model(torch.ones(4, 8, device="cuda")).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    figures = json.loads(next(tmp_path.glob("*.measured")).read_text())
    assert (figures["device_name"], figures["step_kind"], len(figures["seconds"])) == ("Test card", "optimizer", 3)
    assert (figures["peak_allocated_bytes"], figures["flops_per_step"]) == (1 << 30, 2 * 2 * 4 * 8 * 8)
