"""One small loop. Its argument picks how it is written."""

import os
import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

variant = sys.argv[1]
layers = [nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.LayerNorm(2048)) for _ in range(3)]
if variant in ("ddp", "fsdp"):
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = nn.Sequential(*layers).cuda()
if variant == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if variant == "fsdp":
    for module in (*layers, model):
        fully_shard(module)
if variant == "compile":
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
kept = []
for _ in range(500):
    rows = 1 << 19 if variant == "too-large" else 1024
    batch = torch.randn(rows, 2048, device="cuda")
    if variant == "inference":
        with torch.no_grad():
            model(batch).argmax(1).cpu()
        continue
    output = model(batch)
    if variant == "guessed-shape":
        output = output[output[:, 0] > 0]
    output.square().mean().backward()
    if variant == "leak":
        kept.append(output)
    if variant == "by-hand":
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    else:
        optimizer.step()
    model.zero_grad()
