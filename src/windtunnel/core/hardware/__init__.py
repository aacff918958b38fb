"""Sourced facts about GPUs."""

from windtunnel.core.hardware.catalog import all_gpus, mig_profiles, mig_slices, short_names
from windtunnel.core.hardware.gpu import PRECISIONS, Gpu, MigProfile
from windtunnel.core.hardware.gpu_file import load_gpu_file
from windtunnel.core.hardware.names import find_gpu

__all__ = [
    "PRECISIONS",
    "Gpu",
    "MigProfile",
    "all_gpus",
    "find_gpu",
    "load_gpu_file",
    "mig_profiles",
    "mig_slices",
    "short_names",
]
