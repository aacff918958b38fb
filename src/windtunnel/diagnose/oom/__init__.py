"""Why memory ran out: from a log, a memory snapshot, or readings at several batch sizes."""

from windtunnel.diagnose.oom.explain import explain_file
from windtunnel.diagnose.oom.readings import explain_readings

__all__ = ["explain_file", "explain_readings"]
