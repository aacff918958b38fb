"""What `repro`'s fingerprints cost: a small GPT's CPU step with them, with PyTorch's DebugMode, and plain.

Run as `python benchmarks/fingerprint.py`. It exits 1 if a target is missed.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

MOST_SLOWDOWN = 1.5
MOST_GROWTH_BYTES_PER_STEP = 1024
LAYERS, WIDTH, HEADS, TOKENS, BATCH, VOCABULARY = 4, 256, 4, 128, 8, 1024
ROUNDS, TIMED_STEPS, MEMORY_STEPS = 3, 10, 2000


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def trainer(layers, width, batch, tokens):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    blocks = [Block(width) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        ids = torch.randint(VOCABULARY, (batch, tokens + 1))
        optimizer.zero_grad()
        functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def debug_mode():
    from torch.utils._debug_mode import DebugMode

    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


def time_steps(watcher):
    """Processor time, so that a busy machine does not decide the ratio."""
    step, seconds = trainer(LAYERS, WIDTH, BATCH, TOKENS), []
    for _ in range(2 + TIMED_STEPS):
        started = time.thread_time()
        with watcher():
            step()
        seconds.append(time.thread_time() - started)
    return statistics.median(seconds[2:])


def grow():
    """Bytes of resident memory gained per step, over the second half of a long run."""
    import psutil

    step, resident = trainer(1, 16, 2, 8), []
    for _ in range(2):
        for _ in range(MEMORY_STEPS // 2):
            step()
        resident.append(psutil.Process().memory_info().rss)
    return (resident[1] - resident[0]) / (MEMORY_STEPS // 2)


MEASURES = {"time": lambda: time_steps(contextlib.nullcontext), "debug": lambda: time_steps(debug_mode), "memory": grow}


def plainly(measure):
    return json.loads(subprocess.check_output([sys.executable, __file__, measure]))


def fingerprinted(measure):
    from windtunnel.diagnose.repro.runner import Conditions, Horizon, ReproRequest, Runner
    from windtunnel.runtime import find_interpreter, make_job
    from windtunnel.runtime.scratch import scratch_folder

    request = ReproRequest(job=make_job([__file__, measure], None), horizon=Horizon(None, None))
    with scratch_folder() as folder:
        runner = Runner(request, find_interpreter(Path(sys.executable), oldest_torch="2.5"), folder, lambda _: None)
        run = runner.run(measure, Conditions())
        return json.loads(run.output.read_text().splitlines()[-1])


def main():
    rounds = [(plainly("time"), fingerprinted("time")) for _ in range(ROUNDS)]
    plain, ours = (statistics.median(column) for column in zip(*rounds, strict=True))
    debug, growth = plainly("debug"), fingerprinted("memory")
    print(f"GPT, {LAYERS} layers of {WIDTH}, {BATCH} x {TOKENS} tokens, one thread of {os.cpu_count()}")
    print(f"plain step       {plain * 1e3:6.0f} ms")
    print(f"fingerprints     {ours / plain:6.2f} times  (target: at most {MOST_SLOWDOWN})")
    print(f"DebugMode hashes {debug / plain:6.2f} times")
    print(f"memory growth    {growth:6.0f} bytes a step over steps {MEMORY_STEPS // 2} to {MEMORY_STEPS}")
    return ours / plain > MOST_SLOWDOWN or growth > MOST_GROWTH_BYTES_PER_STEP


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(MEASURES[sys.argv[1]]()))
    else:
        sys.exit(main())
