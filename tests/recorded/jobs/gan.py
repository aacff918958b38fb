"""Two models and two optimizers, where the critic is updated twice for each update of the generator."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(128, 2048), nn.ReLU(), nn.Linear(2048, 4096)).cuda()
critic = nn.Sequential(nn.Linear(4096, 2048), nn.LeakyReLU(), nn.Linear(2048, 1)).cuda()
for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters())
for _ in range(1000):
    for _ in range(2):
        real = torch.randn(512, 4096, device="cuda", requires_grad=True)
        fake = generator(torch.randn(512, 128, device="cuda")).detach()
        (slopes,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + slopes.square().mean()).backward()
        for_critic.step()
    for_generator.zero_grad()
    (-critic(generator(torch.randn(512, 128, device="cuda"))).mean()).backward()
    for_generator.step()
