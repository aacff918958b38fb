"""Reads a run's metric from its output or from the files that it wrote."""

from windtunnel.diagnose.seeds.metrics.reading import Reading, held_out_names, read_metric, read_printed_metric
from windtunnel.diagnose.seeds.metrics.samples import Metric, NoMetricError

__all__ = ["Metric", "NoMetricError", "Reading", "held_out_names", "read_metric", "read_printed_metric"]
