"""torch's random number generators."""

import torch

from ....patches import Function, wrap_native
from ..callers import Place, caller
from ..probe import Probe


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
