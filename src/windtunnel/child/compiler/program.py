"""Runs Inductor's wrapper code, which allocates, reuses and frees buffers and calls kernels, on the virtual GPU."""

import os
import re
from types import SimpleNamespace
from typing import Any

import torch

from ...core.trace.notes import Compilation
from ...core.trace.shared import Context
from ..gpu.memory import extent
from ..steps.finder import StepFinder
from .failures import describe
from .fused import FusedKernel
from .places import Place

# Under our own folder, so that its frames stay out of the script's stacks.
_FILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "<wrapper>")
# The wrapper's own bindings to the real CUDA backend, and to the pool of compilers.
_REPLACED = re.compile(r"^(empty_strided_cuda|async_compile) = .*$|^from .* import .* as get_raw_stream$", re.MULTILINE)


class Program:
    """One graph: a forward or a backward."""

    def __init__(self, finder: StepFinder) -> None:
        self._finder, self._gpu = finder, finder.gpu
        self._kernels: dict[str, FusedKernel] = {}
        self._places: list[Place] = []
        self._contexts: dict[tuple[Any, ...], Context] = {}
        self._caller: Context | None = None
        self._owner = torch.nn.Module()
        """Stands for the modules that the graph calls, where none is called around it."""

    def add_kernel(self, kernel: FusedKernel) -> str:
        """Returns its name in the wrapper."""
        name = f"fused_{len(self._kernels)}"
        self._kernels[name] = kernel
        return name

    def add_place(self, node: Any) -> str:
        """Returns a line for the wrapper, after which all that happens is put down to the node's source."""
        self._places.append(Place.of(node))
        return f"move_to({len(self._places) - 1})"

    def load(self, source: str, constants: dict[str, Any]) -> Any:
        names = {
            "__name__": "wrapper",
            "async_compile": SimpleNamespace(wait=lambda names: None),
            "empty_strided_cuda": self._allocate,
            "get_raw_stream": lambda index: 0,
            "move_to": self._move_to,
            **self._kernels,
        }
        exec(compile(_REPLACED.sub("", source), _FILE, "exec"), names)
        names.update(constants)
        self._gpu.note(Compilation("compiled"))
        return SimpleNamespace(__file__=_FILE, call=lambda inputs: self._run(names["call"], inputs))

    def _run(self, call: Any, inputs: list[Any]) -> Any:
        tracker = self._gpu.tracker
        caller = self._caller = tracker.here()
        try:
            outputs = tracker.call(caller.module, caller.phase, call, inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Its inputs are gone by now. The script is rehearsed again, eagerly, and meets the error if it is its own.
            self._gpu.give_up(describe(error))
        finally:
            tracker.position.forward = None
        if not caller.module and caller.phase == "forward" and any(place.from_class for place in self._places):
            self._finder.compiled_call_ended(self._owner)
        return outputs

    def _move_to(self, number: int) -> None:
        position, caller = self._gpu.tracker.position, self._caller
        assert caller
        key = number, caller
        if key not in self._contexts:
            place, origin = self._places[number], caller.forward or caller
            self._contexts[key] = Context(
                origin.stream, "forward", place.module(origin.module), place.stack(origin.stack)
            )
        context = self._contexts[key]
        if caller.phase == "backward":
            position.forward = context
        else:
            position.module, position.stack = context.module, context.stack

    def _allocate(self, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = extent(shape, stride) * dtype.itemsize
        return self._gpu.memory.new_tensor(shape, stride, dtype, size_bytes, self._gpu.tracker.here())
