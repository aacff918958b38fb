from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from windtunnel.child.distributed import libraries
from windtunnel.core.trace.entries import Alloc, Collective, Launch, StreamEvent
from windtunnel.core.world import make_world

WIDTH, BATCH = 512, 4
BLOCK_BYTES = 2 * WIDTH * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(2))

    def forward(self, x):
        return x + self.down(self.up(x))


def build():
    dist.init_process_group("nccl")
    return nn.Sequential(Block(), Block(), Block())


def step(model):
    model(torch.randn(BATCH, WIDTH, device="cuda")).sum().backward()


def traffic_of_a_late_step(rank, model):
    """Bytes by operation and group size."""
    for _ in range(4):
        rank.log.clear()
        model.zero_grad()
        step(model)
    traffic = Counter()
    for each in rank.log.all(Collective):
        traffic[each.operation, len(each.ranks)] += each.size_bytes
    return traffic


def shard(model, **options):
    for module in [*model, model]:
        fully_shard(module, **options)
    return model


def wrap(model, **options):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}])
def test_ddp_reduces_each_gradient_once_while_backward_goes_on(rank, options):
    model = DistributedDataParallel(build(), device_ids=[0], bucket_cap_mb=2, **options)
    assert traffic_of_a_late_step(rank, model) == {("all_reduce", 16): 3 * BLOCK_BYTES}
    first = rank.log.index(rank.log.all(Collective)[0])
    last_matmul = max(i for i, each in enumerate(rank.log) if type(each) is Launch and each.kernel.name == "mm")
    waits = [i for i, each in enumerate(rank.log) if type(each) is StreamEvent and each[1::2] == ("wait", 0)]
    assert first < last_matmul < min(waits)
    assert len(waits) == len(rank.log.all(Collective))


def test_ddp_finds_unused_parameters_and_leaves_them_without_gradient(rank):
    model = build()
    model[0].spare = nn.Linear(4, 4, device="cuda")
    traffic_of_a_late_step(rank, DistributedDataParallel(model, find_unused_parameters=True))
    assert model[0].spare.weight.grad is None
    assert model[0].up.weight.grad is not None


def test_ddp_sends_nothing_under_no_sync_and_half_with_a_compression_hook(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    model = DistributedDataParallel(build())
    model.register_comm_hook(None, bf16_compress_hook)
    assert traffic_of_a_late_step(rank, model) == {("all_reduce", 16): 3 * BLOCK_BYTES // 2}
    with model.no_sync():
        assert not traffic_of_a_late_step(rank, model)


@pytest.mark.parametrize("apply", [shard, wrap])
def test_fsdp_keeps_a_sixteenth_and_gathers_twice(rank, apply):
    model = apply(build())
    assert torch.cuda.memory_allocated() == 3 * BLOCK_BYTES // 16
    traffic = traffic_of_a_late_step(rank, model)
    assert traffic == {("all_gather", 16): 6 * BLOCK_BYTES, ("reduce_scatter", 16): 3 * BLOCK_BYTES}
    assert 0 not in {each.context.stream for each in rank.log.all(Collective)}


@pytest.mark.parametrize("version", [1, 2])
def test_hybrid_sharding_shards_within_a_node_and_reduces_across_nodes(rank, version):
    model = build()
    if version == 1:
        model = wrap(model, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    else:
        shard(model, mesh=init_device_mesh("cuda", (2, 8), mesh_dim_names=("replicate", "shard")))
    assert traffic_of_a_late_step(rank, model) == {
        ("all_gather", 8): 6 * BLOCK_BYTES,
        ("reduce_scatter", 8): 3 * BLOCK_BYTES,
        ("all_reduce", 2): 3 * BLOCK_BYTES // 8,
    }
    assert {len(each.ranks): each.group.node_count for each in rank.log.all(Collective)} == {8: 1, 2: 2}


def test_tensor_parallelism_splits_matmuls_and_reduces_activations(rank):
    model = build()
    mesh = init_device_mesh("cuda", (4, 4), mesh_dim_names=("data", "tensor"))
    for block in model:
        parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    # Once for each block going forward, and going back for all but the first, whose input needs no gradient.
    assert traffic_of_a_late_step(rank, model) == {("all_reduce", 4): 5 * BATCH * WIDTH * 4}
    assert {each.kernel.flops for each in rank.log.all(Launch)} == {0, 2 * BATCH * WIDTH * WIDTH // 4}


@pytest.mark.parametrize("world", [make_world(16_384)])
@pytest.mark.parametrize("apply", [DistributedDataParallel, shard, wrap])
def test_the_work_does_not_grow_with_the_ranks(rank, apply):
    step(apply(build()))
    assert len(rank.log) < 1000


@pytest.mark.parametrize("world", [make_world(96), make_world(96, rank=95)])
@pytest.mark.parametrize("apply", [shard, wrap])
def test_the_shortcuts_for_large_groups_allocate_as_torch_does(rank, apply):
    def requests():
        model = build()
        rank.log.clear()
        step(apply(model))
        dist.destroy_process_group()
        return [each.size_bytes for each in rank.log.all(Alloc) if each.use == "tensor"]

    torch.cuda.set_device(rank.world.rank % 8)
    shortened = requests()
    libraries.MAX_RANKS_WALKED = 96
    assert requests() == shortened


def test_fsdp_1_gathers_optimizer_state_that_other_ranks_hold(rank):
    model = wrap(build(), use_orig_params=True)
    optimizer = torch.optim.Adam(model.parameters())
    step(model)
    optimizer.step()
    state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    assert len(state) == 6
    assert state["2.down.weight"]["exp_avg"].shape == (WIDTH, WIDTH)


def test_a_distributed_checkpoint_holds_this_ranks_whole_shard(rank, tmp_path):
    from torch.distributed import checkpoint

    metadata = checkpoint.save(shard(build()).state_dict(), checkpoint_id=tmp_path)
    assert len(metadata.storage_data) == 6
    assert [each.name for each in tmp_path.glob("*.distcp")] == ["__0_0.distcp"]
