"""A convolutional classifier with epochs, validation on a larger batch and a checkpoint. Its argument is a variant."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

variant = sys.argv[1]
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(3)]
model = nn.Sequential(nn.Conv2d(3, 64, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cuda", enabled=variant == "amp")
data = TensorDataset(torch.zeros(1, 3, 64, 64).expand(6400, -1, -1, -1), torch.zeros(6400, dtype=torch.long))
training, validation = DataLoader(data, 32, shuffle=True), DataLoader(data, 256)
for _ in range(10):
    model.train()
    for images, labels in training:
        with torch.autocast("cuda", torch.float16, enabled=variant == "amp"):
            loss = functional.cross_entropy(model(images.cuda()), labels.cuda())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(loss.item())
    model.eval()
    with torch.no_grad():
        right = sum((model(images.cuda()).argmax(1) == labels.cuda()).sum().item() for images, labels in validation)
    torch.save(model.state_dict(), "model.pt")
