import os

import pytest
import torch
from torch import nn

from windtunnel.core.world import make_world


@pytest.fixture
def world():
    return make_world(8, 4, rank=7)


def test_a_rank_finds_its_gpu_under_its_local_rank(rank):
    assert (torch.cuda.device_count(), os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"]) == (4, "3", "1")
    torch.cuda.set_device(3)
    tensor = torch.ones(4).cuda()
    assert (tensor.device, tensor.get_device(), torch.cuda.current_device()) == (torch.device("cuda:3"), 3, 3)
    assert all(tensor.to(name) is tensor for name in (3, "cuda", "cuda:3", tensor.device))
    assert torch.zeros(1, device="cuda:3").device == tensor.device
    assert torch.ones(1).get_device() == -1
    assert len(torch.cuda.get_rng_state_all()) == 4


def test_the_nodes_other_gpus_can_be_asked_about_but_not_used(rank):
    torch.cuda.set_device(3)
    with torch.cuda.device(1):
        assert (torch.cuda.current_device(), torch.cuda.get_device_name()) == (1, "Test")
    assert torch.cuda.current_device() == 3
    with pytest.raises(rank.Refused, match="puts a tensor on cuda:1, and this rank's GPU is cuda:3"):
        torch.ones(1).to("cuda:1")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(7)


def test_a_rank_that_hides_the_other_gpus_has_cuda_0(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    assert (torch.cuda.device_count(), torch.ones(1).cuda().device) == (1, torch.device("cuda:0"))


def test_spawn_runs_the_rehearsed_rank_in_this_process(rank):
    calls = []
    torch.multiprocessing.spawn(lambda *args: calls.append(args), ("config",), nprocs=4)
    assert calls == [(3, "config")]
    with pytest.raises(rank.Refused, match=r"starts 2 ranks of its own on each machine\. Give --gpus-per-node 2"):
        torch.multiprocessing.spawn(print, nprocs=2)


def test_data_parallel_over_several_gpus_is_refused(rank):
    with pytest.raises(rank.Refused, match=r"nn\.DataParallel drives several GPUs"):
        nn.DataParallel(nn.Linear(2, 2).cuda())
