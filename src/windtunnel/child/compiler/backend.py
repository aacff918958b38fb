"""Inductor as the backend: its own passes, fusion and buffer planning, with all that needs a card switched off."""

from functools import partial
from typing import Any

import torch
from torch._inductor import compile_fx, config

from ...core.trace.notes import Compilation
from ..gpu.memory import is_on_device
from ..gpu.operators import tensors_in
from ..patches import Function, wrap
from ..steps.finder import StepFinder
from . import card, codegen
from .failures import describe
from .values import DiscreteOutputs

# Each of these times kernels on the card.
_TUNING = (
    "max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning", "benchmark_fusion",
    "benchmark_combo_kernel", "triton.multi_kernel",
)  # fmt: skip
_CUDA_GRAPHS = "triton.cudagraphs"
_SETTINGS = {
    **dict.fromkeys((*_TUNING, _CUDA_GRAPHS), False),
    # Only the wrapper in Python can be run, and in one piece.
    **dict.fromkeys(("cpp_wrapper", "fx_wrapper", "graph_partition", "triton.autotune_at_compile_time"), False),
    # They would call or read a kernel that was never built.
    **dict.fromkeys(("benchmark_harness", "benchmark_kernel", "nan_asserts", "alignment_asserts"), False),
    "size_asserts": False,  # A stride that differs from the plan harms no kernel here.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "disable_cpp_codegen": True,  # Host operators in a graph then run one by one, and give their true values.
}


class Backend:
    def __init__(self, finder: StepFinder) -> None:
        self._finder, self._gpu = finder, finder.gpu
        self._is_compiling = False
        self._settings = {name: value for name, value in _SETTINGS.items() if name in config._config}  # type: ignore[attr-defined]

    def install(self) -> None:
        card.install(self._gpu)
        codegen.install(self._finder)
        torch._functorch.config.enable_autograd_cache = False
        torch._functorch.config.graphsafe_rng_functionalization = False  # It serves CUDA graphs alone.
        wrap(compile_fx, "compile_fx", self._compile)
        wrap(compile_fx, "_compile_fx_inner", self._lower)

    def _compile(self, original: Function, graph: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._is_compiling:  # It calls itself, once its settings are in force.
            return original(graph, inputs, *args, **options)
        if not any(map(is_on_device, tensors_in([inputs, [n.meta.get("example_value") for n in graph.graph.nodes]]))):
            return graph.forward
        if self._gpu.card.capability < card.OLDEST_FOR_TRITON:
            self._gpu.note(Compilation("old-card"))
            return graph.forward
        asked = options.get("config_patches") or {}
        self._note_omissions(asked)
        self._is_compiling = True
        try:
            return original(graph, inputs, *args, **options | {"config_patches": asked | self._settings})
        finally:
            self._is_compiling = False

    def _lower(self, original: Function, graph: Any, *args: Any, **options: Any) -> Any:
        if options.get("is_backward"):
            return self._lower_backward(original, graph, *args, **options)
        discrete = DiscreteOutputs(self._gpu, graph)
        lowered = original(graph, *args, **options)
        if discrete.positions and hasattr(lowered, "current_callable"):
            lowered.current_callable = partial(discrete.around, lowered.current_callable)
        return lowered

    def _lower_backward(self, original: Function, *args: Any, **options: Any) -> Any:
        """At its first call, long after `_compile`. Its forward has run by then, so only a new start can be eager."""
        try:
            with config.patch(self._settings):
                return original(*args, **options)
        except Exception as error:
            self._gpu.give_up(describe(error))

    def _note_omissions(self, asked: dict[str, Any]) -> None:
        settings = config.get_config_copy() | asked
        if settings[_CUDA_GRAPHS]:
            self._gpu.note(Compilation("no-cuda-graphs"))
        if any(settings.get(name) for name in _TUNING):
            self._gpu.note(Compilation("not-tuned"))
