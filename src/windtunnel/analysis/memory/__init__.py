"""The peak and its breakdown, as pure functions of a trace."""

from windtunnel.analysis.memory.assess import CONTEXT_BYTES, assess_memory, usable_bytes

__all__ = ["CONTEXT_BYTES", "assess_memory", "usable_bytes"]
