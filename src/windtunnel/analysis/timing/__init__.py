"""From a trace and a card to time. docs/time.md describes the model."""

from windtunnel.analysis.timing.card import Precision, kernel_precision
from windtunnel.analysis.timing.estimate import estimate_time, kernel_seconds, predict_step_seconds, time_assumptions
from windtunnel.analysis.timing.timeline import predict_spans

__all__ = [
    "Precision",
    "estimate_time",
    "kernel_precision",
    "kernel_seconds",
    "predict_spans",
    "predict_step_seconds",
    "time_assumptions",
]
