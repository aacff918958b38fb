"""Why memory ran out: from a log, a memory snapshot, or readings at several batch sizes."""

from windtunnel.diagnose.oom.compare import explain_readings
from windtunnel.diagnose.oom.explain import explain_file

__all__ = ["explain_file", "explain_readings"]
