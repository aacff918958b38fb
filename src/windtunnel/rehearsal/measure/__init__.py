"""Measure a script on the real device, beside the prediction."""

from windtunnel.rehearsal.measure.measure import WARM_UP_STEPS, as_calibration, measure_script

__all__ = ["WARM_UP_STEPS", "as_calibration", "measure_script"]
