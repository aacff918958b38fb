"""From a command line to the job, and from a launcher's counts to the ranks."""

import shlex
from pathlib import Path

import pytest

from windtunnel.core.errors import InputError
from windtunnel.core.world import Machine, make_machine, make_world
from windtunnel.rehearsal.fit.option import find_varied
from windtunnel.runtime import find_interpreter, make_job

FILES = {
    "train.py": "",
    "my train.py": "",
    "run.sh": "echo",
    "go": "#!/usr/bin/env zsh\n",
    "tool": "#!/usr/bin/python3\n",
    "job": "#!/bin/bash\n#SBATCH --gpus=1\n",
    "a.ipynb": '{"cells": []}',
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("train.py -m x", "PY train.py -m x"),
        ("'my train.py'", "PY 'my train.py'"),
        ("tool a", "PY tool a"),
        ("python3 -u -W ignore -X dev train.py -u", "PY -u -W ignore -X dev train.py -u"),
        ("A=1 B='c d' python -um pkg.train x=1", "PY -u -m pkg.train x=1"),
        ("python -mpkg", "PY -m pkg"),
        ("python -c 'import a'", "PY -c 'import a'"),
        ("torchrun --nproc 2 train.py", "PY -m torch.distributed.run --nproc 2 train.py"),
        ("a.ipynb", "PY -m _windtunnel.child.notebook a.ipynb"),
        ("run.sh 8", "bash run.sh 8"),
        ("./go", "/usr/bin/env zsh go"),
        ("bash -x run.sh", "bash -x run.sh"),
        ("job 1", "sbatch job 1"),
        ("make train BATCH=8", "make train BATCH=8"),
        ("'A=4 torchrun \\\r\n  -m pkg --name \"a b\"'", "PY -m torch.distributed.run -m pkg --name 'a b'"),
        ("'cd x && python train.py | tee log'", "bash -c 'cd x && python train.py | tee log'"),
    ],
)
def test_a_line_is_run_as_a_shell_would_and_can_be_written_again(line, command):
    job = make_job(shlex.split(line))
    assert job.command(Path("PY")) == shlex.split(command)
    again = make_job(job.words)
    assert (again.command(Path("PY")), again.variables) == (job.command(Path("PY")), job.variables)


def test_a_module_may_be_the_first_word():
    assert make_job(["a.b", "--json"], True) == make_job(["--json"], "a.b")


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("absent.py", None, "no script absent.py"),
        ("'no such.py'", None, "no script no such.py"),
        ("bash absent.sh", None, "no script absent.sh"),
        ("absent", None, "no script or program absent"),
        ("absent/python train.py", None, "no Python at absent/python"),
        (".", None, "is a folder"),
        ("/dev/null", None, "pipe or a device"),
        ("python3 -u", None, "Name the script after python3"),
        ("A=1", None, "Name the script or the command"),
        ("b.IPYNB", b"{}", "not a Jupyter notebook"),
        ("b.sh", b"echo\r\n", "Windows line ends"),
        ("a.py", "x = 1".encode("utf-16"), "UTF-16"),
        ("a.yaml", b"lr: 1", "not Python"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, line, content, message):
    if content:
        (tmp_path / line).write_bytes(content)
    with pytest.raises(InputError, match=message):
        find_interpreter(None, make_job(shlex.split(line)), oldest_torch="2.5")


@pytest.mark.parametrize(
    ("line", "option", "expected", "given"),
    [
        ("bash run.sh", "BATCH", "BATCH=7 bash run.sh", None),
        ("BATCH=4 A=1 python train.py", "BATCH=", "A=1 BATCH=7 python train.py", 4),
        ("BATCH={} bash run.sh", "{}", "BATCH=7 bash run.sh", None),
        ("make train BATCH=2", "$BATCH", "BATCH=7 make train BATCH=7", 2),
        ("train.py", "BATCH=", "train.py BATCH=7", None),
    ],
)
def test_a_search_can_vary_a_variable(line, option, expected, given):
    varied = find_varied(option, make_job(line.split()))
    assert (varied.at(7).words, varied.given) == (expected.split(), given)


@pytest.mark.parametrize(
    ("machine", "nodes", "per_node", "expected"),
    [
        (Machine(), None, 1, (1, 1)),
        (Machine(), 2, 4, (8, 4)),
        (Machine(64), None, 4, (64, 4)),
        (Machine(16), 4, None, (16, 4)),
        (Machine(16), None, None, (16, 8)),
        (Machine(2, 2, overrules=True), 2, 8, (2, 2)),
    ],
)
def test_a_launcher_and_the_options_give_the_ranks(machine, nodes, per_node, expected):
    world = machine.launch("torchrun", nodes, per_node, 0)
    assert (world.gpus, world.gpus_per_node, world.is_launched) == (*expected, True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_world(0), "must be from 1"),
        (lambda: make_world(10**9), "must be from 1 to 1,048,576"),
        (lambda: make_world(12), "12 GPUs do not fill nodes of 8"),
        (lambda: make_machine(8, 0), "--gpus-per-node"),
        (lambda: make_world(8, rank=8), "ranks are 0 to 7"),
        (lambda: make_world(None, rank=1), "Give --gpus too"),
        (lambda: Machine().launch("torchrun", None, None, 0), "Say how many"),
        (lambda: Machine(4).launch("torchrun", None, 8, 0), "starts 8 on each machine"),
        (lambda: Machine(8).launch("torchrun", None, 1, 0), "--nproc-per-node 8"),
        (lambda: Machine(8).launch("torchrun", 2, 8, 0), "starts 16 GPUs in all"),
    ],
)
def test_counts_that_cannot_be_say_why(make, message):
    with pytest.raises(InputError, match=message):
        make()
