"""Lightning (tried on 2.6): it validates at a batch's number, which an epoch that is cut short never reaches."""

from functools import partial
from types import ModuleType
from typing import Any

from ..fastforward.skipping import Skipper
from ..patches import Function, wrap


def bring_forward(skipper: Skipper, epoch_loop: ModuleType) -> None:
    wrap(epoch_loop, "_TrainingEpochLoop._should_check_val_fx", partial(_should_validate, skipper))


def _should_validate(skipper: Skipper, original: Function, loop: Any, *args: Any, **more: Any) -> Any:
    trainer = loop.trainer
    skipper.expect(evaluation=trainer.enable_validation, saving=trainer.checkpoint_callback)
    if skipper.has_begun and skipper.loaders.has_given_all and trainer.enable_validation:
        return True
    return original(loop, *args, **more)
