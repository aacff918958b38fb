import pytest

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.launchers.command import read_command


@pytest.fixture(autouse=True)
def folder(script, monkeypatch):
    monkeypatch.chdir(script("").parent)


def read(line, gpus=None, gpus_per_node=None, rank=0):
    return read_command(line.split(), None, gpus, gpus_per_node, rank)


@pytest.mark.parametrize(
    ("line", "given", "expected"),
    [
        ("train.py", {}, (1, 1, False)),
        ("train.py", {"gpus": 64}, (64, 8, True)),
        ("train.py", {"gpus": 6}, (6, 6, True)),
        ("torchrun train.py", {}, (1, 1, True)),
        ("torchrun --standalone --nproc_per_node=8 train.py", {}, (8, 8, True)),
        (
            "/env/bin/torchrun --nproc 4 --nnodes=2:4 --node-rank 1 --rdzv_endpoint head:29400 train.py",
            {},
            (8, 4, True),
        ),
        ("torchrun --nproc-per-node 4 train.py", {"gpus": 64}, (64, 4, True)),
        ("torchrun --nproc-per-node gpu --nnodes 4 train.py", {"gpus": 16}, (16, 4, True)),
        ("CUDA_VISIBLE_DEVICES=2,3 torchrun --nproc-per-node auto train.py", {}, (2, 2, True)),
        ("python3 -u -m torch.distributed.run --nproc-per-node 2 train.py", {}, (2, 2, True)),
        ("deepspeed --num_gpus=4 --num_nodes 2 --hostfile hosts train.py", {}, (8, 4, True)),
        ("deepspeed --include localhost:0,1,2 train.py", {}, (3, 3, True)),
        ("deepspeed train.py", {"gpus": 16}, (16, 8, True)),
    ],
)
def test_a_line_gives_its_ranks_and_leaves_the_script_its_arguments(line, given, expected):
    job, world = read(f"{line} --nnodes 9 -m", **given)
    assert (world.gpus, world.gpus_per_node, world.is_launched) == expected
    assert (str(job.script), job.arguments) == ("train.py", ("--nnodes", "9", "-m"))


def test_a_line_between_quotes_is_split_as_a_shell_would():
    line = "OMP_NUM_THREADS=4 torchrun \\\r\n  --nproc-per-node 2 \\\n -m pkg.train --name 'a b'"
    job, world = read_command([line], None, None)
    assert (job.module, job.arguments, world.environment()["OMP_NUM_THREADS"]) == ("pkg.train", ("--name", "a b"), "4")


def test_the_launcher_may_be_our_own_module_option():
    assert read_command(["torch.distributed.run", "--nproc-per-node=2", "train.py"], True, None)[1].gpus == 2


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("python -m torch.distributed.launch --nproc_per_node 4", ("--local-rank=1",)),
        ("python -m torch.distributed.launch --nproc_per_node 4 --use_env", ()),
        ("deepspeed --num_gpus 4", ("--local_rank=1",)),
        ("deepspeed --num_gpus 4 --no_local_rank", ()),
    ],
)
def test_older_launchers_pass_the_local_rank_as_an_option(line, arguments):
    job, world = read(f"{line} train.py", gpus=8, rank=5)
    assert world.start(job).arguments == arguments


@pytest.mark.parametrize(
    ("line", "given", "message"),
    [
        ("train.py", {"gpus": 0}, "must be from 1"),
        ("train.py", {"gpus": 10**9}, "must be from 1 to 1,048,576"),
        ("train.py", {"gpus": 12}, "12 GPUs do not fill nodes of 8"),
        ("train.py", {"gpus": 8, "gpus_per_node": 0}, "--gpus-per-node"),
        ("train.py", {"gpus": 8, "rank": 8}, "ranks are 0 to 7"),
        ("train.py", {"rank": 1}, "Give --gpus too"),
        ("torchrun --nproc-per-node 8", {}, "names no script"),
        ("torchrun --nproc-per-node train.py", {}, "has no value"),
        ("torchrun --nproc-per-node= train.py", {}, "shell variable"),
        ("torchrun --nproc-per-node $GPUS train.py", {}, "whole number"),
        ("torchrun --nproc-per-node gpu train.py", {}, "Say how many"),
        ("torchrun --nproc-per-node 8 train.py", {"gpus": 4}, "starts 8 on each machine"),
        ("torchrun train.py", {"gpus": 8}, "--nproc-per-node 8"),
        ("torchrun --nproc-per-node 8 --nnodes 2 train.py", {"gpus": 8}, "starts 16 GPUs in all"),
        ("torchrun --no-python train.sh", {}, "another program"),
        ("accelerate config", {}, "only `accelerate launch`"),
    ],
)
def test_a_line_that_cannot_be_followed_says_why(line, given, message):
    with pytest.raises(InputError, match=message):
        read(line, **given)
