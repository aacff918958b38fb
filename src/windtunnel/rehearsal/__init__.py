"""Rehearse a script on a virtual GPU."""

from windtunnel.rehearsal.attempt import OLDEST_TORCH, Setup, StepsWanted, parse_steps
from windtunnel.rehearsal.rehearse import rehearse

__all__ = ["OLDEST_TORCH", "Setup", "StepsWanted", "parse_steps", "rehearse"]
