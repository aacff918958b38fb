"""The log of steps: each one's losses and state, and the end of the run after enough of them."""

import base64
import contextlib
import os
import platform
import posix
import struct
import sys
import time
import zlib
from typing import Any

import torch

from ....core.trace.entries import StepEnds
from ... import events
from ...ending import begin_training, leave
from ...events import Order
from ...steps.counting import StepTracker, count_weights
from .fingerprints import (
    FingerprintLog,
    Module,
    ModuleTracker,
    bytes_of,
    fingerprint,
    is_watched,
    local,
    on_host,
    tensors_in,
    unwatched,
)
from .probe import Probe

# The facts about this machine and these libraries that can change a result.

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "MKL_CBWR")


def describe_setup() -> dict[str, Any]:
    facts = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": getattr(sys.modules.get("numpy"), "__version__", "absent"),
        "platform": f"{sys.platform} {platform.machine()}",
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cpu_threads": torch.get_num_threads(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
        **(_cuda_facts() if torch.cuda.is_initialized() else {}),
    }
    return {"facts": {name: str(value) for name, value in facts.items()}}


def _cuda_facts() -> dict[str, object]:
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    cudnn: Any = torch.backends.cudnn
    return {
        "gpu": torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        "cudnn": cudnn.version(),
        "cudnn_benchmark": cudnn.benchmark,
        "cudnn_deterministic": cudnn.deterministic,
        "tf32_matmul": has_tf32 and _allows_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul),
        "tf32_convolution": has_tf32 and _allows_tf32(cudnn, getattr(cudnn, "conv", None)),
    }


def _allows_tf32(old_switch: Any, new_switch: Any) -> bool:
    try:
        return bool(old_switch.allow_tf32)
    except RuntimeError:  # From torch 2.9, reading the old switch can raise once the new one has been set.
        return bool(new_switch.fp32_precision == "tf32")


# A sketch of the training state after each step, small enough to save and to compare within a tolerance.

_VALUES_PER_SKETCH = 512
_MIN_VALUES_PER_TENSOR = 4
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
    each = max(_VALUES_PER_SKETCH // max(len(tensors), 1), _MIN_VALUES_PER_TENSOR)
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


_WAIT_FOR_RANKS_SECONDS = 30
_now = getattr(time.perf_counter, "__wrapped__", time.perf_counter)  # The script's clock may be pinned.


class Steps:
    """Logs each step, with the losses and the state that belong to it."""

    def __init__(self, probe: Probe, log: FingerprintLog, modules: ModuleTracker) -> None:
        self._probe = probe
        self._log = log
        self._state = StateRecorder(modules) if probe.settings["state"] else None
        self._steps = StepTracker(lambda kind, it: count_weights(kind, it) if kind != "forward" or is_watched() else 0)
        self._kind = "forward"
        self._losses: list[float] = []
        self._first_step_at = 0.0
        events.backward.before(self._before_backward)
        events.backward.after(lambda _, gradients: log.anchor("weights", "gradient", gradients))
        events.update.before(self._before_update, Order.STEP)
        events.update.after(self._after_update)
        self._steps.marked.subscribe(self._on_mark, Order.STOP)
        probe.note("setup", **describe_setup())

    def _before_backward(self, roots: object, _: object) -> None:
        self._log.anchor("loss", "loss", roots)
        with unwatched():
            scalars = [tensor for root in tensors_in(roots) if (tensor := local(root)) is not None]
            self._losses += [float(tensor.detach().real) for tensor in scalars if tensor.numel() == 1]

    def _before_update(self, optimizer: torch.optim.Optimizer, _: object) -> None:
        if self._state and self._kind != "optimizer" and self._steps.is_first(optimizer):
            self._probe.note("start", state=self._state.of_start(optimizer))

    def _after_update(self, optimizer: torch.optim.Optimizer, _: object) -> None:
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        self._log.anchor("weights", "weights", trained)

    def _on_mark(self, mark: StepEnds, subject: Any, result: object) -> None:
        if not self._steps.ends_step(mark):
            return
        if mark.kind != self._kind:
            self._kind, self._probe.steps = mark.kind, 0
        if mark.kind != "forward":
            self._end_step(subject if mark.kind == "optimizer" else None)
        elif self._steps.counter.counts[mark] > self._probe.steps:  # Not twice, where a busier module takes over.
            self._log.anchor("output", "output", result)
            self._end_step(None, result)

    def _end_step(self, optimizer: torch.optim.Optimizer | None, output: object = None) -> None:
        probe, losses, self._losses = self._probe, self._losses, []
        if not probe.name:
            return
        probe.steps += 1
        if probe.steps == 1:
            self._first_step_at = _now()
            begin_training(probe.scratch)
            probe.note("setup", **describe_setup())
            if not is_watched():
                probe.note("other-thread")
        state = self._state.of_step(optimizer, output) if self._state else None
        probe.note("step", kind=self._kind, number=probe.steps, losses=losses, seconds=_now(), state=state)
        probe.record((("step", self._kind, None, None, None, False, ""), probe.steps, 0, (), 0, "", (), b""))
        probe.flush()
        if probe.steps >= self._last_step():
            probe.note("cut")
            self._wait_for_other_ranks()
            leave(probe.scratch)

    def _last_step(self) -> float:
        """The first rank to run out of time names a step a little ahead, so that all end at the same one."""
        limit, seconds = self._probe.settings["steps"] or float("inf"), self._probe.settings["seconds"]
        if seconds is None:
            return limit
        agreed = self._probe.folder / "last-step"
        if _now() - self._first_step_at > seconds:
            with contextlib.suppress(FileExistsError):
                posix.symlink(str(self._probe.steps + 2), agreed)
        try:
            return min(limit, int(posix.readlink(agreed)))
        except FileNotFoundError:
            return limit

    def _wait_for_other_ranks(self) -> None:
        """A rank that left first would break the collective that another is finishing."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        posix.mkdir(self._probe.folder / f"done-{self._probe.name}")
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size())
        deadline = _now() + _WAIT_FOR_RANKS_SECONDS
        while sum(name.startswith("done-") for name in posix.listdir(self._probe.folder)) < ranks and _now() < deadline:
            time.sleep(0.01)
