"""Stands for the reader's own script in the manual's commands."""

import argparse
import os

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lr", type=float, default=0.05)
args, _ = parser.parse_known_args()

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
width, length = (2048, 1024) if device == "cuda" else (8, 4)
model = torch.nn.Sequential(torch.nn.Embedding(4096, width), torch.nn.Linear(width, 4096)).to(device)
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
for _ in range(20):
    tokens = torch.randint(4096, (args.batch_size, length), device=device)
    loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.4f}")
