"""The task of `windtunnel measure`: times the script's steps on the real device. It works from torch 2.5 on."""

import json
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ...core.trace.shared import Frame, users_line
from ..ending import Survived, describe, follow, print_traceback, stack_of
from ..imports import when_imported
from ..patches import Function, wrap
from ..script import leave

_KINDS = ("forward", "backward", "optimizer")


def main(settings: dict[str, Any], folder: Path, run_script: Callable[[], None]) -> None:
    stopwatch = Stopwatch(settings, folder / "measured.json")
    when_imported("torch", stopwatch.attach)
    follow(run_script, stopwatch)


def worker(settings: dict[str, Any], folder: Path) -> None:
    """Only the script's first process is timed."""


class Stopwatch:
    """Steps are counted as in a rehearsal. On a GPU each is marked by an event, so that nothing waits for us."""

    def __init__(self, settings: dict[str, Any], file: Path) -> None:
        self._settings, self._file, self._pid = settings, file, os.getpid()
        self._torch: Any = None
        self._kind = "forward"
        self._owner: Callable[[], object] = lambda: None
        self._marks: list[Any] = []
        self._depth = 0
        self._figures: dict[str, Any] = {}
        self._counter: Any = None
        self._peaks = {"peak_allocated_bytes": 0, "peak_reserved_bytes": 0}

    def attach(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        self._torch = torch
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.amp.GradScaler, "step", self._scaler_step)
        wrap(torch._C, "_cuda_resetPeakMemoryStats", self._reset_peaks, required=False)  # A CPU build has none.
        self._call_module = torch.nn.Module._call_impl
        wrap(torch.nn.Module, "_call_impl", self._forward)

    def has_begun(self) -> bool:
        return bool(self._marks)

    def succeed(self, survived: Survived | None = None) -> NoReturn:
        if survived and not self._marks:
            self._finish_without_figures(
                f"The script ended without a step, after an error: {survived.message}", survived.stack
            )
        if self._torch and self._torch.backends.mps.is_available() and self._torch.mps.current_allocated_memory():
            self.give_up("It uses Apple's GPU, and only CUDA devices and the CPU can be timed.")
        self._finish(self._figures or self._read())

    def fail(self, error: BaseException) -> NoReturn:
        print_traceback(error)
        if self._figures:  # In the step that only counts FLOPs, which takes more memory.
            self._finish(self._figures)
        self._finish_without_figures(f"The script failed: {describe(error)}", stack_of(error))

    def give_up(self, reason: str) -> NoReturn:
        self._finish({"failure": (f"Cannot measure this. {reason}", None, None)})

    def _finish_without_figures(self, message: str, stack: Frame | None) -> NoReturn:
        self._finish({"failure": (message, *users_line(stack))})

    def _finish(self, figures: dict[str, Any]) -> NoReturn:
        self._file.write_text(json.dumps(figures))
        leave()

    def _count_by(self, kind: str) -> None:
        if _KINDS.index(kind) > _KINDS.index(self._kind):
            self._kind, self._marks, self._owner = kind, [], lambda: None
            self._torch.nn.Module._call_impl = self._call_module  # Training pays nothing for each module's call.

    def _make_optimizer(self, original: Function, *args: Any, **options: Any) -> None:
        original(*args, **options)
        self._count_by("optimizer")

    def _reset_peaks(self, original: Function, device: int) -> None:
        self._keep_peaks()
        original(device)

    def _keep_peaks(self) -> None:
        now = self._torch.cuda.max_memory_allocated(), self._torch.cuda.max_memory_reserved()
        self._peaks = {name: max(kept, size) for (name, kept), size in zip(self._peaks.items(), now, strict=True)}

    def _before_update(self, *_: object) -> None:
        self._depth += 1

    def _after_update(self, optimizer: object, *_: object) -> None:
        self._depth -= 1
        self._step_ended("optimizer", optimizer)

    def _scaler_step(self, original: Function, scaler: Any, optimizer: Any, /, *args: Any, **options: Any) -> Any:
        """An update that the scaler skips is a step all the same."""
        marks = len(self._marks)
        result = original(scaler, optimizer, *args, **options)
        if len(self._marks) == marks:
            self._step_ended("optimizer", optimizer)
        return result

    def _backward(self, original: Function, /, *args: Any, **options: Any) -> None:
        self._count_by("backward")
        original(*args, **options)
        if self._torch._C._current_autograd_node() is None:  # Checkpointing runs a backward inside the backward.
            self._step_ended("backward", self)

    def _forward(self, original: Function, module: Any, /, *args: Any, **options: Any) -> Any:
        self._depth += 1
        try:
            result = original(module, *args, **options)
        finally:
            self._depth -= 1
        if not self._depth and not self._torch.is_grad_enabled() and any(True for _ in module.parameters()):
            self._step_ended("forward", module)
        return result

    def _step_ended(self, kind: str, owner: object) -> None:
        if kind != self._kind or self._depth or os.getpid() != self._pid:
            return
        if self._owner() is None:
            self._owner = weakref.ref(owner)
        if self._owner() is not owner:
            return
        if self._counter:
            self._figures["flops_per_step"] = self._counter.get_total_flops()
            self.succeed()
        self._marks.append(self._mark())
        if len(self._marks) >= self._settings["steps"]:
            self._stop_timing()

    def _stop_timing(self) -> None:
        """FLOPs are counted in one more step, since counting slows it."""
        if not (self._settings["count_flops"] and self._is_on_gpu()):
            self.succeed()
        from torch.utils.flop_counter import FlopCounterMode

        self._figures = self._read()
        self._file.write_text(json.dumps(self._figures))
        self._counter = FlopCounterMode(display=False).__enter__()

    def _is_on_gpu(self) -> bool:
        return bool(self._torch and self._torch.cuda.is_initialized() and self._torch.cuda.max_memory_allocated())

    def _mark(self) -> Any:
        event = self._torch.cuda.Event(enable_timing=True) if self._is_on_gpu() else None
        if event:
            event.record()
        return time.perf_counter(), event

    def _read(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"step_kind": self._kind if self._marks else None}
        if self._is_on_gpu():
            self._torch.cuda.synchronize()
            self._keep_peaks()
            figures |= {"device_name": self._torch.cuda.get_device_name(), **self._peaks}
        pairs = zip(self._marks, self._marks[1:], strict=False)
        seconds = [a.elapsed_time(b) / 1000 if a and b else end - start for (start, a), (end, b) in pairs]
        return figures | {"seconds": seconds}
