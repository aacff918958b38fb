"""The task of `windtunnel measure`: times the script's steps on the real device. It works from torch 2.5 on."""

import json
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ...core.scratch import Scratch
from ...core.trace.shared import Frame, users_line
from ..ending import Survived, begin_training, describe, follow, is_main_process, leave, stack_of, stop_command
from ..imports import when_imported
from ..patches import Function, wrap

_KINDS = ("forward", "backward", "optimizer")


def start(settings: dict[str, Any], scratch: Scratch) -> None:
    if os.environ.get("RANK", "0") == "0":  # The other ranks keep pace with it.
        stopwatch = Stopwatch(settings, scratch)
        when_imported("torch", stopwatch.attach)
        follow(stopwatch)


class Stopwatch:
    """Steps are counted as in a rehearsal. On a GPU each is marked by an event, so that nothing waits for us."""

    def __init__(self, settings: dict[str, Any], scratch: Scratch) -> None:
        self._settings, self._scratch, self._pid = settings, scratch, os.getpid()
        self._file = Path(scratch.task, f"{time.time():.6f}-{self._pid}.measured")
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

    def succeed(self, survived: Survived | None = None) -> None:
        """The command goes on to a process that takes more steps, if it has one."""
        if not self._marks:
            if survived:
                self._write_failure(
                    f"The script ended without a step, after an error: {survived.message}", survived.stack
                )
        elif self._torch.backends.mps.is_available() and self._torch.mps.current_allocated_memory():
            self._write_failure(
                "Cannot measure this. It uses Apple's GPU, and only CUDA devices and the CPU can be timed."
            )
        else:
            self._write(self._figures or self._read())

    def fail(self, error: BaseException) -> None:
        if self._figures:  # In the step that only counts FLOPs, which takes more memory.
            self._finish()
        self._write_failure(f"The script failed: {describe(error)}", stack_of(error))
        if self._marks or is_main_process():
            stop_command(self._scratch)

    def _finish(self) -> NoReturn:
        """Inference may come before the training, in a process of its own."""
        self.succeed()
        if self._kind == "forward":
            leave(self._scratch)
        stop_command(self._scratch)

    def _write_failure(self, message: str, stack: Frame | None = None) -> None:
        self._write({"failure": (message, *users_line(stack))})

    def _write(self, figures: dict[str, Any]) -> None:
        if os.getpid() == self._pid:
            self._file.write_text(json.dumps(figures))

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
            self._finish()
        if not self._marks:
            begin_training(self._scratch)
        self._marks.append(self._mark())
        if len(self._marks) >= self._settings["steps"]:
            self._stop_timing()

    def _stop_timing(self) -> None:
        """FLOPs are counted in one more step, since counting slows it."""
        if not (self._settings["count_flops"] and self._is_on_gpu()):
            self._finish()
        from torch.utils.flop_counter import FlopCounterMode

        self._figures = self._read()
        self._write(self._figures)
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
