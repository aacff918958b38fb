"""Each case is a function. It asserts what the script itself can see, and the tests read its trace."""

import torch
from torch import nn

MIB = 1 << 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4096, 64)
        self.layers = nn.ModuleList([nn.Linear(64, 64)])

    def forward(self, tokens):
        hidden = self.table(tokens)
        hidden = self.layers[0](hidden)
        return hidden.float().tanh().sum()


def training():
    model = Net().cuda()
    model.compile(fullgraph=True, mode="max-autotune")
    model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    tokens = torch.zeros(32, dtype=torch.long).cuda()

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens)
        loss.backward()

    def steady_step():
        model.zero_grad()
        step()

    step()
    steady_step()


def chain():
    function = torch.compile(lambda x: (x.sin() + 1).cos() * x, dynamic=True)
    for size_mib in (4, 8):
        x = torch.empty(size_mib * MIB // 4, device="cuda")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function(x)
        assert torch.cuda.max_memory_allocated() - before == size_mib * MIB
        assert torch.cuda.memory_allocated() == before


def values():
    @torch.compile
    def longest(mask, x, on_host):
        if (x * 2).isnan().any():
            raise FloatingPointError
        return mask.sum(-1).max(), on_host + 1

    length, on_host = longest(torch.tensor([[1, 1, 0], [1, 0, 0]]).cuda(), torch.empty(MIB).cuda(), torch.ones(2))
    assert (length.item(), on_host.tolist()) == (2, [2, 2])
    assert torch.compile(lambda x: x * 3)(torch.ones(2)).tolist() == [3, 3]


def stand_ins():
    @torch.compile(fullgraph=True)
    def function(x):
        return x.cuda().type(torch.half) + (x.cuda().is_cuda + torch.is_autocast_enabled())

    assert function(torch.ones(8)).dtype is torch.half


def broken_pass(graph):
    raise KeyError("a slip")


def failing_forward():
    with (
        torch._inductor.config.patch(post_grad_custom_post_pass=broken_pass),
        torch._dynamo.config.patch(suppress_errors=True),
    ):
        torch.compile(lambda x: x.sin().cos())(torch.empty(8, device="cuda"))


def refused():
    torch.compile(lambda x: (print("a break"), x.sin()), fullgraph=True)(torch.empty(8, device="cuda"))


for case in (training, chain, values, stand_ins, failing_forward, refused):
    case()
torch.compiler.reset()
