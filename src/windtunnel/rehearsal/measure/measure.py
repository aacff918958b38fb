"""From a script to its measured figures, and the prediction for the same card."""

import platform
from collections.abc import Callable, Iterator
from datetime import date
from statistics import median

from windtunnel.core.errors import InputError, NoVerdictError
from windtunnel.core.hardware import Gpu, find_gpu
from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.results.measure import WARM_UP_STEPS, Calibration, MeasureReport, Readings
from windtunnel.core.results.run import RunReport
from windtunnel.core.secrets import mask_command
from windtunnel.rehearsal import OLDEST_TORCH, Setup, rehearse
from windtunnel.rehearsal.measure.probe import Probed, probe
from windtunnel.runtime import Interpreter, Job, Limits, Output, SandboxPolicy

_UNEVEN_FROM = 1.5


def measure_script(
    job: Job,
    interpreter: Interpreter,
    *,
    steps: int,
    gpu: Gpu | None,
    earlier: Calibration | None,
    limits: Limits,
    sandbox: SandboxPolicy,
    output: Output,
    tell: Callable[[str], None] = lambda stage: None,
) -> MeasureReport:
    """`gpu` names the card where the catalog would not know it by its own name."""
    can_predict = interpreter.has_torch(OLDEST_TORCH)
    tell(f"Running {steps} steps for real")
    probed, guard = probe(
        job,
        interpreter,
        steps=steps,
        count_flops=not can_predict,
        limits=limits,
        sandbox=sandbox,
        output=output,
    )
    seconds = probed.seconds[WARM_UP_STEPS - 1 :]
    if probed.step_kind is None:
        raise NoVerdictError(
            "The script ended without a step to time: an optimizer's update, a backward pass, "
            "or a model's call under torch.no_grad()."
        )
    if not seconds:
        raise NoVerdictError(f"The script ended within {WARM_UP_STEPS} steps, a mere warm-up. Let it run longer.")
    card = (gpu or _recognise(probed.device_name)) if probed.device_name else None
    if card and can_predict:
        tell(f"Rehearsing on a virtual {card.id}")
        rehearsed = _rehearse(Setup(job, card, interpreter, steps, limits, sandbox=sandbox))
    else:
        rehearsed = _why_no_prediction(probed, card)
    predicted = rehearsed if isinstance(rehearsed, RunReport) else None
    measured = Readings(
        step_seconds=median(seconds),
        step_seconds_range=(min(seconds), max(seconds)),
        peak_allocated_bytes=probed.peak_allocated_bytes,
        peak_reserved_bytes=probed.peak_reserved_bytes,
        mfu=_mfu(median(seconds), probed, card, predicted),
    )
    return MeasureReport(
        findings=[*([rehearsed] if isinstance(rehearsed, Finding) else []), *_doubts(seconds, job, earlier)],
        device="cuda" if probed.device_name else "cpu",
        device_name=probed.device_name or f"this machine's CPU ({platform.machine()})",
        gpu=card.id if card else None,
        step_kind=probed.step_kind,
        steps_timed=len(seconds),
        measured=measured,
        predicted=_as_readings(predicted) if predicted else None,
        earlier=earlier,
        environment=interpreter.as_environment(),
        guard=guard,
    )


def as_calibration(report: MeasureReport, job: Job) -> Calibration:
    return Calibration(
        date=date.today().isoformat(),
        job=_words(job),
        device=report.device,
        device_name=report.device_name,
        gpu=report.gpu,
        torch_version=report.environment.torch_version,
        measured=report.measured,
        predicted=report.predicted,
    )


def _words(job: Job) -> list[str]:
    program = job.script.name if job.script else job.module or job.runner[0]
    return mask_command([*job.variables, program, *job.arguments])


def _recognise(name: str) -> Gpu | None:
    try:
        return find_gpu(name)
    except InputError:
        return None


def _rehearse(setup: Setup) -> RunReport | Finding:
    try:
        return rehearse(setup)
    except (InputError, NoVerdictError) as error:  # The measurement stands without it.
        message = f"There is no prediction to compare with. {error}"
        file, line = (error.file, error.line) if isinstance(error, NoVerdictError) else (None, None)
        return Finding(code="no-prediction", severity="info", message=message, file=file, line=line)


def _why_no_prediction(probed: Probed, card: Gpu | None) -> Finding:
    if probed.device_name is None:
        message = "The script used no CUDA device, so this is the CPU's time. It says nothing of a GPU's."
        return Finding(code="measured-on-cpu", severity="warning", message=message)
    if card is None:
        message = f"The catalog lacks {probed.device_name}, so there is no prediction to compare with."
        return Finding(code="no-prediction", severity="info", message=message, fix=Fix("Give --gpu or --gpu-file."))
    message = f"A prediction needs torch {OLDEST_TORCH} or newer. MFU is of the card's half-precision peak."
    return Finding(code="no-prediction", severity="info", message=message)


def _mfu(seconds: float, probed: Probed, card: Gpu | None, predicted: RunReport | None) -> float | None:
    if predicted and predicted.time.mfu and predicted.time.step_seconds:
        return predicted.time.mfu * predicted.time.step_seconds / seconds
    peak = card.tflops.get("bf16") or card.tflops.get("fp16") if card else None
    return probed.flops_per_step / seconds / (peak * 1e12) if peak and probed.flops_per_step else None


def _as_readings(report: RunReport) -> Readings:
    return Readings(
        step_seconds=report.time.step_seconds,
        step_seconds_range=report.time.step_seconds_range,
        peak_allocated_bytes=report.memory.peak_allocated_bytes,
        peak_reserved_bytes=report.memory.peak_reserved_bytes,
        mfu=report.time.mfu,
    )


def _doubts(seconds: list[float], job: Job, earlier: Calibration | None) -> Iterator[Finding]:
    if max(seconds) > _UNEVEN_FROM * min(seconds):
        message = f"The slowest step took {max(seconds) / min(seconds):.2g} times as long as the fastest."
        yield Finding(code="uneven-steps", severity="info", message=message, fix=Fix("Time more of them with --steps."))
    if earlier and earlier.job != _words(job):
        message = f"The earlier figures are of another job: {' '.join(earlier.job)}."
        yield Finding(code="other-job", severity="warning", message=message)
