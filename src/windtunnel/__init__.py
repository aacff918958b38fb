"""Test a PyTorch training job before renting a GPU for it. These names are the whole Python API."""

import importlib
from typing import TYPE_CHECKING

from windtunnel.core.errors import InputError, NoVerdictError

if TYPE_CHECKING:
    from windtunnel.api import (
        check_stack,
        estimate_cost,
        explain_oom,
        find_divergence,
        rehearse,
        rehearse_model,
        run_seeds,
    )

__all__ = [
    "InputError",
    "NoVerdictError",
    "check_stack",
    "estimate_cost",
    "explain_oom",
    "find_divergence",
    "rehearse",
    "rehearse_model",
    "run_seeds",
]


def __getattr__(name: str) -> object:
    """Late, so that importing one small part of the package does not import all."""
    if name not in __all__:
        raise AttributeError(f"module 'windtunnel' has no attribute {name!r}")
    return getattr(importlib.import_module("windtunnel.api"), name)
