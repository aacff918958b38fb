"""The file that `measure --save` writes, and its use in a rehearsal."""

import json
from pathlib import Path

import msgspec

from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.gpu import CalibratedGpu
from windtunnel.core.results.measure import Calibration, Readings
from windtunnel.core.secrets import mask_command
from windtunnel.core.units.text import read_text

_FORMAT, _MOST_BYTES = 1, 1 << 20
# Beyond this factor the measurement is of something else than the kernels, such as a starving loader.
_MOST_SCALE = 3


def read_calibration(path: Path) -> Calibration:
    try:
        fields = json.loads(read_text(path, _MOST_BYTES))
        version = fields["windtunnel_calibration"]
        if version > _FORMAT:
            raise InputError(f"{path} is in format {version}, and this release reads {_FORMAT}. Upgrade Windtunnel.")
        saved = msgspec.convert(fields, Calibration)
        return msgspec.structs.replace(saved, job=mask_command(saved.job))  # Version 0.1 stored them as they were.
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        raise InputError(f"{path} is not a whole calibration. Make one with `windtunnel measure --save`.") from None


def encode_calibration(calibration: Calibration) -> bytes:
    return json.dumps(msgspec.to_builtins(calibration), indent=2).encode() + b"\n"


def can_calibrate(measured: Readings, predicted: Readings | None) -> bool:
    scale = _scale(measured, predicted)
    return scale is not None and 1 / _MOST_SCALE <= scale <= _MOST_SCALE


def _scale(measured: Readings, predicted: Readings | None) -> float | None:
    if measured.step_seconds and predicted and predicted.step_seconds:
        return measured.step_seconds / predicted.step_seconds
    return None


def calibrate(gpu: Gpu, path: Path) -> CalibratedGpu:
    """The card, with all its times scaled by what was measured over what was predicted."""
    saved = read_calibration(path)
    if saved.device != "cuda":
        raise InputError(f"{path} was measured on a CPU, which says nothing of a GPU. Run `measure` on the card.")
    if saved.gpu != gpu.id:
        advice = f"Give --gpu {saved.gpu}, or leave" if saved.gpu else "Leave"
        raise InputError(f"{path} was measured on {saved.device_name}, not on {gpu.id}. {advice} out --calibration.")
    if (scale := _scale(saved.measured, saved.predicted)) is None:
        raise InputError(f"{path} holds no predicted time to compare with. `measure` said why when it was made.")
    if not can_calibrate(saved.measured, saved.predicted):
        raise InputError(
            f"In {path} a step took {scale:.2g} times the prediction: too far off to carry over. "
            "Most often the data loader or another process was the cause. Mend that, and measure again."
        )
    return CalibratedGpu(**msgspec.structs.asdict(gpu), time_scale=scale)
