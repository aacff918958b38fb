"""Random generators of the device. Each is a CPU generator underneath, which draws the few values that are kept."""

import struct
from typing import Any

import torch

from ...patches import provide, replace
from ..backend import device_generators, native
from ..gpu import VirtualGpu

_STATE = struct.Struct("<QQ")
_Native: Any = native.Generator


def install(gpu: VirtualGpu) -> None:
    replace(torch, "Generator", Generator)
    replace(torch.cuda, "default_generators", (Generator("cuda"),))
    provide(native, _accelerator_getDefaultGenerator=lambda index: torch.cuda.default_generators[0])


class _AnyGenerator(type(_Native)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Native)


class Generator(_Native, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Stands in for `torch.Generator`, since a backend in Python cannot give torch a generator of its own."""

    __module__ = "torch"  # A pickle then names `torch.Generator`, as on a real GPU.

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls) if torch.device(device).type == "cuda" else _Native(device)

    def __init__(self, device: Any = "cpu") -> None:
        self._offset = 0
        device_generators[self._cdata] = self

    def __reduce__(self) -> Any:
        return Generator, ("cuda",), (self.initial_seed(), self._offset, None)

    def __setstate__(self, state: Any) -> None:
        seed, self._offset, _ = state
        self.manual_seed(seed)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_state(self) -> torch.Tensor:
        """A seed and an offset, as on CUDA, so that the state in a real checkpoint loads."""
        return torch.tensor(list(_STATE.pack(self.initial_seed(), self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> "Generator":
        if new_state.dtype is not torch.uint8 or not new_state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        seed, self._offset = _STATE.unpack(bytes(new_state[-_STATE.size :].tolist()).ljust(_STATE.size, b"\0"))
        self.manual_seed(seed)
        return self

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "Generator":
        self._offset = offset
        return self

    def clone_state(self) -> "Generator":
        return Generator("cuda").set_state(self.get_state())

    graphsafe_get_state = clone_state

    def graphsafe_set_state(self, state: "Generator") -> "Generator":
        return self.set_state(state.get_state())
