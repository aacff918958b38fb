"""The sources of divergence inside torch: its generators, kernels, uninitialised tensors and loaders."""

import contextlib
import time
from typing import Any

import torch
from torch.utils.data._utils import fetch

from ...patches import Function, replace, wrap, wrap_native
from .fingerprints import FingerprintLog
from .operators import Operator
from .probe import Place, Probe, caller, user_place
from .sources import garbage

# torch's random number generators.


class TorchGenerators:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._is_accelerator_seeded = False
        if (seed := probe.global_seed("torch-global")) is not None:
            torch.manual_seed(seed)
        # A saved and restored state carries its seed with it, so this tells even then whether the script seeded.
        self._seed_at_start = torch.initial_seed()
        wrap_native(torch.Generator, "seed", self._seed)
        wrap_native(torch.Generator, "manual_seed", self._manual_seed)

    def note_draw(self, generator: torch.Generator | None, output: torch.Tensor, place: Place) -> None:
        if generator is None and not output.is_cpu:
            is_seeded = self._is_accelerator_seeded
        else:
            is_seeded = (generator or torch.default_generator).initial_seed() != self._seed_at_start
        if not is_seeded:
            self._probe.meet("torch-global", place)

    def _seed(self, original: Function, generator: torch.Generator) -> int:
        """Also behind `torch.seed()`, which sounds like a question and is an order."""
        seed = self._probe.seed_for("torch-reseed", caller())
        return int(original(generator)) if seed is None else generator.manual_seed(seed).initial_seed()

    def _manual_seed(self, original: Function, generator: torch.Generator, seed: int) -> torch.Generator:
        original(generator, seed)
        if generator.device.type != "cpu" and seed != self._seed_at_start:  # Ours reaches CUDA only once that starts.
            is_default = generator.device.type != "cuda" or any(generator is g for g in torch.cuda.default_generators)
            self._is_accelerator_seeded |= is_default
        return generator


# Kernels that may give other outputs for the same inputs.

_INDEXED_WRITES = {"aten.index_put", "aten.index_put_", "aten._index_put_impl_"}
_PARALLEL_FROM_VALUES = 32768  # at::internal::GRAIN_SIZE


class Kernels:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._is_pinned = probe.is_pinned("kernel")
        self._refused: set[str] = set()
        if self._is_pinned:
            _force_determinism(fill=probe.settings["recipe"], warn_only=probe.settings["warn_only"])
        if probe.is_pinned("cpu-threads"):
            torch.set_num_threads(1)
            wrap(torch, "set_num_threads", lambda *_: None)

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
        if operator.name in _INDEXED_WRITES and _adds_in_parallel(operator, args, kwargs):
            self._probe.meet("kernel", place)
            args = _second_half_first(*args) if self._probe.variant % 2 else args
        try:
            return operator.function(*args, **kwargs)
        except RuntimeError as error:
            if not self._is_pinned or "does not have a deterministic implementation" not in str(error):
                raise
        if operator.name not in self._refused:
            self._refused.add(operator.name)
            self._probe.note("refusal", operator=operator.name, file=place[0], line=place[1])
        # Only for this call: `warn_only` throughout would leave attention non-deterministic.
        with contextlib.ExitStack() as afterwards:
            torch._C._set_deterministic_algorithms(False)
            afterwards.callback(torch._C._set_deterministic_algorithms, True)
            return operator.function(*args, **kwargs)


def _adds_in_parallel(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """On the CPU, threads add into repeated indices in whatever order they arrive."""
    values = operator.argument("values", args, kwargs)
    is_large = values.is_cpu and values.dtype is torch.float32 and values.numel() >= _PARALLEL_FROM_VALUES
    is_racing = torch.get_num_threads() > 1 and not torch.are_deterministic_algorithms_enabled()
    return bool(is_large and is_racing and operator.argument("accumulate", args, kwargs))


def _second_half_first(target: torch.Tensor, indices: list[Any], values: torch.Tensor, *rest: Any) -> Any:
    """As if the last thread had arrived first. On a busy machine they come in the same order run after run."""
    if all(index is not None and index.dtype is torch.int64 and index.shape == indices[0].shape for index in indices):
        is_row_by_row = indices[0].dim() and values.shape == (*indices[0].shape, *target.shape[len(indices) :])
        if is_row_by_row:
            values, *indices = (tensor.roll(len(tensor) // 2, 0) for tensor in (values, *indices))
    return target, indices, values, *rest


def _force_determinism(*, fill: bool, warn_only: bool) -> None:
    """And keep it so, though the script or its framework set these switches too."""
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    torch._C._set_deterministic_fill_uninitialized_memory(fill)
    for name in ("use_deterministic_algorithms", "set_deterministic_debug_mode"):
        wrap(torch, name, lambda *_, **__: None)
    for name, value in (("benchmark", False), ("deterministic", True)):
        setattr(torch.backends.cudnn, name, value)
        replace(vars(type(torch.backends.cudnn))[name], "setter", lambda _: None)


# Uninitialised tensors. They are filled differently in each run, so that reading one cannot agree by chance.


def fill_with_garbage(probe: Probe, tensor: torch.Tensor, place: Place) -> None:
    # In deterministic mode torch has filled it already.
    if torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory():
        return
    value = garbage(probe, place, is_fraction=tensor.is_floating_point() or tensor.is_complex())
    if tensor.layout is torch.strided and not tensor.is_quantized:
        try:
            tensor.fill_(value)
        except RuntimeError:  # A dtype that only stores bits, or strides that overlap.
            return


# DataLoaders: the order of their batches, and what their workers produce.

_HOLD_BACK_SECONDS = 0.2


def watch_loaders(probe: Probe, log: FingerprintLog) -> None:
    def make_loader(original: Function, loader: Any, *args: Any, **options: Any) -> None:
        original(loader, *args, **options)
        if not getattr(loader, "in_order", True) and loader.num_workers > 1:
            loader.in_order = probe.meet("unordered-loader", user_place()) == "pinned"
            probe.has_unordered_loader |= not loader.in_order

    def fetch_batch(original: Function, *args: Any) -> Any:
        worker = torch.utils.data.get_worker_info()
        # Each run holds back another worker at first, so that a race does not come out the same by chance.
        if worker and probe.has_unordered_loader and worker.id == probe.variant % 2:
            probe.has_unordered_loader = False
            time.sleep(_HOLD_BACK_SECONDS)
        batch = original(*args)
        if worker:
            log.anchor("batch", "batch", batch)
            probe.flush()
        return batch

    wrap(torch.utils.data.DataLoader, "__init__", make_loader)
    wrap(fetch, "_MapDatasetFetcher.fetch", fetch_batch)
    wrap(fetch, "_IterableDatasetFetcher.fetch", fetch_batch)
