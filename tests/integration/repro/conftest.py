import sys
from textwrap import dedent, indent

import pytest

TRAINING = """\
import os, random, sys, time
import numpy as np
import torch
from torch import nn
{seeds}
x, y = torch.randn(32, 4), torch.randn(32, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
{before}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 7):
    batch = x
{each}
    loss = (model(batch) - y).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{after}
print(f"loss={{loss.item()}}")
"""


@pytest.fixture
def cold_repro(cli, script, tmp_path, monkeypatch):
    """Runs `windtunnel repro OPTIONS train.py ARGUMENTS` on source text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def run(source, *options, arguments=()):
        return cli("repro", "--python", sys.executable, *options, script(source).name, *arguments)

    return run


@pytest.fixture
def repro(cold_repro, warm):
    return cold_repro


@pytest.fixture
def training():
    """A small training script with text put in before its loop, in each step, and after."""

    def write(before="", each="", after="", seeds="torch.manual_seed(0)"):
        parts = {"before": dedent(before), "each": indent(dedent(each), "    "), "after": dedent(after)}
        return TRAINING.format(seeds=seeds, **parts)

    return write


@pytest.fixture
def marked():
    """The number of the line that ends in a comment."""
    return lambda source, mark="here": next(
        number for number, line in enumerate(dedent(source).lstrip("\n").split("\n"), 1) if line.endswith(f"# {mark}")
    )
