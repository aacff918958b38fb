"""RNN, LSTM and GRU layers as one cuDNN call, where the composite would step through time."""

from functools import partial
from typing import Any

import torch

from ...patches import replace
from ..autocast import cast
from ..backend import aten, native, overload, replace_composite
from ..gpu import VirtualGpu

_CUDNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_COMPOSITE = native.DispatchKey.CompositeImplicitAutograd


def install(gpu: VirtualGpu) -> None:
    for name, mode in _CUDNN_MODES.items():
        replace_composite(f"{name}.input", partial(_padded, overload(f"{name}.input"), mode))
        replace_composite(f"{name}.data", partial(_packed, overload(f"{name}.data"), mode))
    # Flattening would only move the weights into one block of the same size.
    replace(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)


def _padded(op: Any, mode: int, sequence: torch.Tensor, *args: Any) -> Any:
    if not _suits_cudnn(sequence):
        return op._op_dk(_COMPOSITE, sequence, *args)
    return _run(mode, sequence, [], *args)


def _packed(op: Any, mode: int, sequence: torch.Tensor, batch_sizes: torch.Tensor, *args: Any) -> Any:
    if not _suits_cudnn(sequence):
        return op._op_dk(_COMPOSITE, sequence, batch_sizes, *args)
    return _run(mode, sequence, batch_sizes.tolist(), *args, False)


def _suits_cudnn(sequence: torch.Tensor) -> bool:
    return native._get_cudnn_enabled() and sequence.dtype is not torch.bfloat16 and sequence.numel() > 0


def _run(mode: int, sequence: Any, batch_sizes: list[int], state: Any, weights: Any, *options: Any) -> Any:
    _, layers, dropout, train, bidirectional, batch_first = options
    states, flat = state if isinstance(state, list) else [state], sequence.new_empty(0)
    if torch.is_autocast_enabled("cuda"):  # Always to fp16, and with a copy of the weights.
        sequence, states, weights = cast([sequence, states, weights], torch.float16)
    hidden, cell = states[0], states[1] if len(states) > 1 else None
    size = states[-1].shape[-1]
    projection = hidden.shape[-1] if hidden.shape[-1] != size else 0
    per_layer = len(weights) // (layers * (1 + bidirectional))
    shape = mode, size, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes
    return aten._cudnn_rnn(sequence, weights, per_layer, flat, hidden, cell, *shape, None)[: 1 + len(states)]
