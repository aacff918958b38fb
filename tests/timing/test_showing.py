import json
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from windtunnel.analysis.timing import predict_spans
from windtunnel.core.hardware import find_gpu
from windtunnel.core.results.run import Time
from windtunnel.core.secrets import Secrets
from windtunnel.core.trace.entries import LoaderWait, Sync
from windtunnel.render.files import timeline_file
from windtunnel.render.run import describe_time


def lines(time):
    return [text.plain for text in describe_time(time)]


def test_the_summary_gives_two_digits_a_range_and_the_bound():
    rates = {"mfu": 0.4137, "mfu_precision": "bf16", "tokens_per_second": 53_456}
    assert lines(Time(step_seconds=0.1534, step_seconds_range=(0.1366, 1.749), bound="memory", **rates)) == [
        "about 150 ms a step (140 ms to 1.7 s), mostly memory traffic",
        "53,000 tokens/s a GPU, MFU 41% of the bf16 peak",
    ]


def test_the_summary_warns_of_what_the_time_leaves_out(make):
    opaque = replace(make.add(1 << 20), operator="custom::scan", kind="opaque")
    assert lines(make.time([LoaderWait(make.context(), 2), make.launch(opaque)]))[1:] == [
        "or much longer: the time of custom::scan is unknown",
        "2.0 s with data loading as slow as on this machine",
    ]


def test_a_timeline_has_a_track_for_the_host_and_each_stream_and_no_slices_overlap(make):
    product = make.launch(make.matmul(4096, 4096, 4096), module="Net.\udc80")
    step = [product, *make.wait(1, 0, 1), make.collective(1 << 24, stream=1), product, Sync(make.context(), "item")]
    spans = predict_spans(make.trace(step), find_gpu("h100"))
    events = json.loads(timeline_file(spans, "H100", Secrets()))["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    tracks = {
        name: [each for each in events if each["ph"] == "X" and each["tid"] == tid] for tid, name in names.items()
    }
    assert {name: [each["name"] for each in track] for name, track in tracks.items()} == {
        "host": ["mm", "all_reduce", "mm", "wait: item"],
        "stream 0": ["mm", "mm"],
        "stream 1": ["all_reduce"],
    }
    assert all(one["ts"] + one["dur"] <= two["ts"] for track in tracks.values() for one, two in pairwise(track))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--timeline", "train.py"], "ends in .json"),
        (["--timeline", "absent/step.json"], "cannot write"),
        (["--gpu", "l4", "--interconnect", "nvlink"], "l4 has no NVLink"),
    ],
)
def test_bad_options_are_refused_before_the_rehearsal(cli, script, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    outcome = cli("run", *options, script("print('it ran')"))
    assert (outcome.status, outcome.stdout) == (2, "")
    assert words in outcome.stderr


def test_a_real_script_with_every_family_of_kernel_is_timed(cli, script, tmp_path):
    path = script("""
        import torch
        from torch import nn
        from torch.nn import functional as F

        torch.distributed.init_process_group("nccl")
        with torch.device("cuda"):
            text = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoderLayer(64, 2), nn.LSTM(64, 8))
            image = nn.Sequential(
                nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, groups=32),
                nn.GroupNorm(4, 32), nn.ConvTranspose2d(32, 8, 2, 2), nn.Upsample(scale_factor=2),
            )
        optimizer = torch.optim.AdamW([*text.parameters(), *image.parameters()])
        for _ in range(3):
            tokens = torch.randint(100, (4, 16)).cuda()
            words = text(tokens)[0].flatten(0, 1)
            pixels = image(torch.randn(2, 3, 32, 32, device="cuda"))
            loss = F.cross_entropy(words[words.sum(1).argsort()], tokens.flatten() % 8)
            (loss + torch.cat([pixels, pixels]).cumsum(0).mean()).backward()
            torch.distributed.all_reduce(pixels.detach())
            optimizer.step()
    """)
    options = "--gpus", 16, "--interconnect", "pcie+100Gb/s", "--timeline", tmp_path / "step.json"
    time = cli("run", "--json", "--python", sys.executable, *options, path).json["time"]
    assert {each["name"] for each in time["by_family"]} >= {
        "matmul", "convolution", "attention", "recurrent", "softmax", "norm", "reduction", "indexing", "pooling",
        "elementwise", "copy", "optimizer",
    }  # fmt: skip
    assert (time["bound"], time["tokens_per_step"], time["unknown_kernels"]) == ("host", 64, [])
    assert time["links"] == ["pcie5 at 63 GB/s a GPU", "network at 12.5 GB/s a node"]
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert max(each.get("ts", 0) for each in events) == pytest.approx(time["step_seconds"] * 1e6, rel=0.1)
