import torch
from torch import nn


def train():
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank())
    layers = [each for _ in range(3) for each in (nn.Linear(1024, 1024), nn.GELU())]
    model = torch.compile(nn.Sequential(*layers).cuda())
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    for _ in range(3):
        model(torch.empty(8, 1024, device="cuda")).sum().backward()


train()
