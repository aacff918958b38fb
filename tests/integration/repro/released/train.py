import torch

weight = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
optimizer = torch.optim.SGD([weight], lr=0.25)
for _ in range(2):
    optimizer.zero_grad()
    (weight * weight).sum().backward()
    optimizer.step()
