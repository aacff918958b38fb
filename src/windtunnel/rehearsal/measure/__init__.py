"""Measure a script on the real device, beside the prediction."""

from windtunnel.rehearsal.measure.measure import as_calibration, measure_script

__all__ = ["as_calibration", "measure_script"]
