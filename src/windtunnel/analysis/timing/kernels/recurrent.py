"""cuDNN's recurrent layers: one large product for the inputs, then a small one for each step of time."""

from windtunnel.analysis.timing.card import Card
from windtunnel.analysis.timing.kernels.matmul import Product, arithmetic_seconds, with_memory
from windtunnel.analysis.timing.precision import kernel_precision
from windtunnel.core.trace.shared import Kernel

_GATE_PASSES = 3
_STEP_SECONDS = 4e-6


def recurrent_seconds(kernel: Kernel, card: Card) -> float:
    arguments, precision = kernel.arguments, kernel_precision(kernel, card.gpu)
    sequence, steps = arguments["input"], _time_steps(kernel)
    tokens, item_bytes = sequence.numel // sequence.shape[-1], sequence.item_bytes

    def product(m: int, n: int, k: int) -> float:
        arithmetic = arithmetic_seconds(Product(1, m, n, k, item_bytes, precision), card)
        return with_memory(arithmetic, item_bytes * (m * k + k * n + _GATE_PASSES * m * n), precision, card)

    seconds, weights = 0.0, arguments["weight"]
    for first in range(0, len(weights), arguments["weight_stride0"]):
        inward, onward = weights[first].shape, weights[first + 1].shape
        seconds += steps * (_STEP_SECONDS + product(max(tokens // steps, 1), *onward)) + product(tokens, *inward)
        if "backward" in kernel.name:
            seconds += product(tokens, *inward) + product(tokens, *onward)
    return seconds


def _time_steps(kernel: Kernel) -> int:
    arguments = kernel.arguments
    return len(arguments["batch_sizes"]) or int(arguments["input"].shape[arguments["batch_first"]])
