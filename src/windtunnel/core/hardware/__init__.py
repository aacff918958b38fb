"""Sourced facts about GPUs."""

from windtunnel.core.hardware.catalog import all_gpus, find_gpu, mig_profiles, mig_slices, short_names
from windtunnel.core.hardware.gpu import PRECISIONS, Gpu, MigProfile, load_gpu_file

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
