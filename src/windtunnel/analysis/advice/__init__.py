"""What to change in a script and what that would gain, as pure functions of a trace. One family of rules a file."""

from windtunnel.analysis.advice.arithmetic import tensor_core_share
from windtunnel.analysis.advice.attention_calls import list_attention
from windtunnel.analysis.advice.rules import advise
from windtunnel.analysis.advice.subject import Subject

__all__ = ["Subject", "advise", "list_attention", "tensor_core_share"]
