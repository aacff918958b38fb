import torch
from torch import nn
from torch.distributed.fsdp import fully_shard


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).sin()


def train():
    torch.distributed.init_process_group("nccl")
    model = nn.Sequential(Block(1024, 1024), Block(1024, 1024)).cuda()
    for block in model:
        block.compile()
        fully_shard(block)
    fully_shard(model)(torch.empty(8, 1024, device="cuda")).sum().backward()


train()
