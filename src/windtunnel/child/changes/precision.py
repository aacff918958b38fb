"""Mixed precision: autocast from the model's call to backward, so that it covers the loss, and a scaler for fp16."""

from collections.abc import Callable
from typing import Any

import torch

from .. import events
from ..events import Order
from ..patches import Function, wrap
from .stage import Stage

_HALVES = (torch.float16, torch.bfloat16)


def use_bf16(stage: Stage) -> None:
    def make_scaler(original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        scaler._enabled = False

    _Autocast(stage, "bf16", torch.bfloat16).install()
    wrap(torch.amp.GradScaler, "__init__", make_scaler)


def use_fp16(stage: Stage) -> None:
    def keep_fp32(model: torch.nn.Module) -> None:
        """A scaler refuses gradients in 16 bits."""
        for weight in model.parameters() if torch.is_grad_enabled() else ():
            if weight.requires_grad and weight.dtype in _HALVES:
                weight.data = weight.data.float()
                stage.applied("fp16", "the trained weights in fp32")

    stage.before_model.subscribe(keep_fp32)
    _Autocast(stage, "fp16", torch.float16).install()
    _Scaler(stage).install()


class _Autocast:
    def __init__(self, stage: Stage, name: str, dtype: torch.dtype) -> None:
        self._stage, self._name, self._dtype = stage, name, dtype
        self._is_open = False

    def install(self) -> None:
        self._stage.before_model.subscribe(lambda model: self._open())
        self._stage.after_model.subscribe(lambda: None if torch.is_grad_enabled() else self._close())
        wrap(torch.autocast, "__enter__", self._enter_scripts_own)
        events.backward.around(self._close_for_backward, Order.CHANGE)
        events.update.around(self._close_and_call, Order.CHANGE)

    def _open(self) -> None:
        """Not with the context manager: the script's own regions need not nest with ours."""
        if not torch.is_autocast_enabled("cuda"):
            torch.set_autocast_enabled("cuda", True)
            torch.set_autocast_dtype("cuda", self._dtype)
            if not self._is_open:
                torch.autocast_increment_nesting()
            self._is_open = True
            self._stage.applied(self._name, f"{self._name} autocast over the model and its loss")

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            torch.set_autocast_enabled("cuda", False)
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    def _close_for_backward(self, proceed: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`autograd.grad` is a part of the loss, as in a gradient penalty."""
        if kwargs["accumulate_grad"]:
            self._close()
        return proceed(*args, **kwargs)

    def _close_and_call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._close()
        return original(*args, **kwargs)

    def _enter_scripts_own(self, original: Function, region: Any) -> Any:
        if region.device == "cuda" and region.fast_dtype in _HALVES and region.fast_dtype != self._dtype:
            region.fast_dtype = self._dtype
            if region._enabled:
                self._stage.applied(self._name, f"the script's autocast set to {self._name}")
        return original(region)


class _Scaler:
    """Scales each loss and steps through the scaler, unless the script has one of its own at work."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._scaler: Any = None
        self._stands_aside = False

    def install(self) -> None:
        wrap(torch.amp.GradScaler, "scale", self._notice_scripts_own)
        events.backward.around(self._backward, Order.CHANGE)
        events.update.around(self._step, Order.CHANGE)

    def _notice_scripts_own(self, original: Function, scaler: Any, outputs: Any) -> Any:
        self._stands_aside |= scaler is not self._scaler and scaler.is_enabled()
        return original(scaler, outputs)

    def _backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stands_aside or not kwargs["accumulate_grad"] or self._stage.gpu.tracker.position.phase != "forward":
            return original(tensors, *args, **kwargs)
        self._scaler = self._scaler or torch.amp.GradScaler("cuda")
        self._stage.applied("fp16", "a GradScaler")
        return original(self._scaler.scale(tensors), *args, **kwargs)

    def _step(self, step: Function, optimizer: Any, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if self._stands_aside:
            return step(optimizer, *filter(None, [closure]), **kwargs)
        loss = closure() if closure else None  # A scaler takes no closure, so Lightning too calls it first.
        if self._scaler is None:
            step(optimizer, **kwargs)
            return loss
        self._stands_aside = True  # The scaler calls `step` again.
        try:
            self._scaler.step(optimizer, **kwargs)
        finally:
            self._stands_aside = False
        self._scaler.update()
        return loss
