"""A stack from this machine. Nothing here imports torch, and nothing is changed."""

from windtunnel.diagnose.doctor.live.machine import examine

__all__ = ["examine"]
