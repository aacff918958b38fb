"""Tensors on the wrong device, devices that are not there, and operators that the card is too old for."""

from collections.abc import Callable

import torch

from ..backend import device_generators, native
from ..card import Card
from ..operators import Named, Operator, tensors_in

_MAY_BE_ON_HOST = {
    "index": {"indices"},
    "_index_put_impl": {"indices"},
    "_ctc_loss": {"targets"},
    "_ctc_loss_backward": {"targets"},
    "bernoulli": {"p"},
    "_foreach_addcdiv": {"scalars"},
    "_foreach_addcmul": {"scalars"},
}
_LEAST_CAPABILITY = {"_scaled_mm": (8, 9), "_scaled_mm_v2": (8, 9), "_scaled_grouped_mm": (9, 0), "_int_mm": (7, 5)}


def refuse_ordinal(index: int) -> None:
    raise torch.AcceleratorError("CUDA error: invalid device ordinal")


check_other_ordinal: Callable[[int], None] = refuse_ordinal
"""Replaced where the node has more GPUs than one."""


def check_ordinal(device: torch.device | None) -> None:
    if device is not None and device.index:
        check_other_ordinal(device.index)


def check_capability(card: Card, operator: Operator) -> None:
    if (least := _LEAST_CAPABILITY.get(operator.family)) and card.capability < least:
        raise RuntimeError(
            f"torch.{operator.family} needs a CUDA device with compute capability >= {least[0]}.{least[1]}"
        )


def check_devices(operator: Operator, named: Named) -> None:
    allowed = _MAY_BE_ON_HOST.get(operator.family, ())
    for name, value in named.items():
        if isinstance(value, torch.device):
            check_ordinal(value)
        if isinstance(value, native.Generator) and value._cdata not in device_generators:
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{value.device.type}'")
        on_host = [each for each in tensors_in(value) if each.is_cpu and (each.dim() or name in operator.written)]
        if on_host and name not in allowed and operator.op.namespace == "aten":
            raise RuntimeError(_mixed_devices_message(operator.family, name))


def _mixed_devices_message(family: str, name: str) -> str:
    if family in ("index", "_index_put_impl") and name == "self":
        return "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
    return (
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
        f"(when checking argument {name} in method {family})"
    )
