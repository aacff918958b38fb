"""A sketch of the training state after each step, small enough to save and to compare within a tolerance."""

import base64
import struct
import zlib
from typing import Any

import torch

from ... import events
from .fingerprint import bytes_of, fingerprint, local, on_host, tensors_in, unwatched
from .modules import Module, ModuleTracker, is_watched

_VALUES_PER_SKETCH = 512
_FEWEST_VALUES_PER_TENSOR = 4
# These choose an implementation, or restate another entry.
_NOT_HYPERPARAMETERS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}


class StateRecorder:
    def __init__(self, modules: ModuleTracker) -> None:
        self._modules = modules
        self._names: list[str] = []
        self._fed: int | None = None
        self._batch = self._generator = 0
        events.forward.before(self._see_batch)

    def _see_batch(self, module: Module, arguments: object) -> None:
        """A running checksum, so that micro-batches come to the same as the batch that they were cut from."""
        first = next(tensors_in(arguments), None)
        if first is None or not is_watched() or (first := local(first)) is None or not torch.is_grad_enabled():
            return
        with unwatched():
            if self._fed is None:
                self._fed, self._generator = id(module), fingerprint(_generator_state(first.device))[0]
            if self._fed == id(module):
                values = on_host(first.detach())
                self._batch = zlib.crc32(bytes_of(values), self._batch)

    def of_start(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._sketch_all(optimizer, with_gradients=False)

    def of_step(self, optimizer: torch.optim.Optimizer | None, output: object) -> dict[str, Any]:
        state = self._sketch_all(optimizer, with_gradients=True)
        if output is not None:
            with unwatched():
                state["sketches"]["outputs"] = _sketch(list(tensors_in(output)))
        state.update(batch=self._batch, generator=self._generator)
        self._fed, self._batch = None, 0
        return state

    def _sketch_all(self, optimizer: torch.optim.Optimizer | None, *, with_gradients: bool) -> dict[str, Any]:
        known = self._modules.parameters()
        groups = optimizer.param_groups if optimizer else [{"params": [weight for _, weight in known.values()]}]
        weights = [weight for group in groups for weight in group["params"]]
        names = [known.get(id(weight), (f"parameter {number}",))[0] for number, weight in enumerate(weights)]
        tensors: dict[str, list[Any]] = {"weights": weights}
        if with_gradients:
            tensors["gradients"] = [weight.grad for weight in weights]
        if optimizer:
            held = [optimizer.state.get(weight, {}) for weight in weights]
            keys = {key: None for entry in held for key, value in entry.items() if torch.is_tensor(value)}
            tensors.update({f"optimizer state {key}": [entry.get(key) for entry in held] for key in keys})
        is_new, self._names = names != self._names, names
        with unwatched(), torch.no_grad():
            sketches = {name: _sketch(values) for name, values in tensors.items()}
            return {"names": names if is_new else [], "sketches": sketches, "settings": _hyperparameters(groups)}


def _generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _sketch(tensors: list[Any]) -> dict[str, Any]:
    """One digest of them all, and as many values from each, with zeros for what is missing."""
    each = max(_VALUES_PER_SKETCH // max(len(tensors), 1), _FEWEST_VALUES_PER_TENSOR)
    digests, values = [], []
    for tensor in tensors:
        picked: list[float] = []
        if torch.is_tensor(tensor) and (tensor := local(tensor)) is not None:
            flat = on_host(tensor.detach().to_dense()).reshape(-1)
            digests.append(fingerprint(flat)[0])
            picked = flat[:: len(flat) // each | 1][:each].real.float().tolist()
        values += picked + [0.0] * (each - len(picked))
    packed = struct.pack(f"<{len(values)}f", *values)
    return {"digest": zlib.crc32(repr(digests).encode()), "values": base64.b64encode(packed).decode()}


def _hyperparameters(groups: list[dict[str, Any]]) -> dict[str, float]:
    found = {}
    for number, group in enumerate(groups):
        for key in sorted(group.keys() - _NOT_HYPERPARAMETERS):
            parts = group[key] if isinstance(group[key], (tuple, list)) else [group[key]]
            for position, value in enumerate(parts):
                if isinstance(value, (int, float)) or (torch.is_tensor(value) and value.numel() == 1):
                    name = key if len(parts) == 1 else f"{key}[{position}]"
                    found[name if len(groups) == 1 else f"{name} of group {number}"] = float(value)
    return found
