"""Puts the virtual GPU together."""

import gc
from typing import Any

import torch

from . import autocast, autograd, dynamic, registry, sparse, storage, transfers
from .api import device, generators, libraries, memory, streams, tensors, unsupported
from .gpu import VirtualGpu
from .host_weights import HostWeights
from .paths import attention, normalization, recurrent, transformer

_PARTS = (
    *(storage, transfers, dynamic, autograd, sparse),
    *(attention, normalization, recurrent, transformer),
    *(device, generators, libraries, memory, streams, tensors, unsupported),
    registry,
)


def install(gpu: VirtualGpu) -> None:
    # Our record of each live tensor would set off a full collection in every step of a deep model. A real run has few.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10 * old)
    autocast.install()
    HostWeights(gpu).install()
    for part in _PARTS:
        part.install(gpu)
    # A lazy module's parameter knows the methods that it allows by identity, and some have been replaced.
    allowed: list[Any] = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    allowed += [getattr(torch.Tensor, method.__name__, method) for method in allowed]
