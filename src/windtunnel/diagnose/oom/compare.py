"""Answers "why does my bigger card use more memory per sample?" and "what is my largest batch?" from readings."""

from collections.abc import Iterator

from msgspec.structs import replace

from windtunnel.core.hardware import Gpu
from windtunnel.core.results.common import Finding
from windtunnel.core.results.oom import Cause, Forecast, OomReport, Reading
from windtunnel.core.units.numbers import format_bytes
from windtunnel.diagnose.oom.fixes import LIST_PROCESSES
from windtunnel.diagnose.oom.forecast import fit_line, forecast
from windtunnel.diagnose.oom.readings import parse_readings

_SHOW_TRUE_USE = """\
Show the true use, read the peak after a step, and do so at two batch sizes. Prefer these peaks \
to nvidia-smi: a growing pool doubles and never shrinks.
TensorFlow 2, before the first use of a GPU:
  for gpu in tf.config.list_physical_devices("GPU"):
      tf.config.experimental.set_memory_growth(gpu, True)
  tf.config.experimental.get_memory_info("GPU:0")["peak"]  # 2.5 on
TensorFlow 1:
  config = tf.ConfigProto()
  config.gpu_options.allow_growth = True
  session = tf.Session(config=config)
  session.run(tf.contrib.memory_stats.MaxBytesInUse())
JAX: set XLA_PYTHON_CLIENT_PREALLOCATE=false
  jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
PyTorch has no pool, but keeps a cache:
  torch.cuda.max_memory_allocated()"""

# What can make one card need more than another for the same job: code, claim, and the experiment that tests it.
_SUSPECTS = (
    (
        "suspect-cudnn-workspace",
        "cuDNN's autotuner takes faster algorithms with larger workspaces where there is room, so use grows with the "
        "card.",
        "Rerun with TF_CUDNN_WORKSPACE_LIMIT_IN_MB=256, or in PyTorch with torch.backends.cudnn.benchmark = False and "
        "CUDNN_CONV_WSCAP_DBG=256. If the batch then fits or the gap closes, it was the workspace.",
    ),
    (
        "suspect-different-job",
        "The runs may differ: in the versions of the framework, CUDA or cuDNN, in precision, or in input size.",
        "Compare the package lists of both, and print the shape and dtype of each batch. Then run one fixed, made-up "
        "batch on both in one environment. If the gap closes, the jobs differed.",
    ),
    (
        "suspect-leak",
        "Memory may grow from step to step: tensors kept in a list, or in TensorFlow 1 nodes added inside the loop.",
        "Note the step that fails, and print the memory in use at each step. A leak rises, and a smaller batch only "
        "fails later. In TensorFlow 1, session.graph.finalize() raises at the line that adds a node.",
    ),
    (
        "suspect-other-process",
        "Another process may hold part of the card: a desktop, a notebook, or an earlier run that never ended.",
        f"Just before the job starts, this should list nothing:\n{LIST_PROCESSES}",
    ),
)


def explain_readings(texts: list[str], gpu: Gpu | None = None) -> OomReport:
    """`gpu` is one more card to predict for."""
    readings, cards = parse_readings(texts, gpu)
    cards |= {gpu.id: gpu} if gpu else {}
    forecasts = {name: forecast(card, readings) for name, card in cards.items()}
    failures = [reading for reading in readings if reading.used_bytes is None]
    early = [failure for failure in failures if failure.batch <= _expected(forecasts[failure.gpu])]
    return OomReport(
        cause=_cause(readings, failures, early, forecasts),
        failure_count=len(failures),
        readings=readings,
        forecasts=[_bounded(each, failures) for each in forecasts.values()],
        findings=list(_findings(readings, early, forecasts)),
    )


def _expected(forecast: Forecast) -> int:
    return forecast.largest_batch or forecast.batch_at_least or 0


def _bounded(forecast: Forecast, failures: list[Reading]) -> Forecast:
    """No prediction stands above a batch that was seen to fail on that card."""
    failed = [failure.batch for failure in failures if failure.gpu == forecast.gpu]
    if not failed or forecast.largest_batch_range is None:
        return forecast
    low, high = forecast.largest_batch_range
    if min(failed) <= low:
        return replace(forecast, largest_batch=None, largest_batch_range=None, batch_at_least=low)
    return replace(forecast, largest_batch_range=(low, min(high, min(failed) - 1)))


def _cause(
    readings: list[Reading], failures: list[Reading], early: list[Reading], forecasts: dict[str, Forecast]
) -> Cause:
    pools = any(reading.looks_preallocated for reading in readings)
    opening = "The readings look like a preallocated pool, not like the job's own use. " if pools else ""
    if early:
        subject = "But a pool cannot" if pools else "The job's size cannot"
        expected = _expected(forecasts[early[0].gpu])
        ending = f"explain the failure {_at(early[0])}: the same job should reach {expected} or more there."
        return Cause(kind="unknown", summary=f"{opening}{subject} {ending}")
    for failure in failures:
        card = forecasts[failure.gpu]
        if card.fixed_bytes is not None and card.per_sample_bytes is not None:
            need = card.fixed_bytes + card.per_sample_bytes * failure.batch
            summary = f"The job needs about {format_bytes(need)} {_at(failure)}, which has "
            return Cause(kind="too-large", summary=f"{summary}{format_bytes(failure.capacity_bytes)} for everything.")
    ending = f"These readings do not show why it fails {_at(failures[0])}." if failures else _outlook(forecasts)
    return Cause(kind="unknown", summary=opening + ending)


def _outlook(forecasts: dict[str, Forecast]) -> str:
    fitting = [f"{each.largest_batch:,} on {each.gpu}" for each in forecasts.values() if each.largest_batch]
    return f"A batch of {', and of '.join(fitting)} should fit." if fitting else "The readings give no largest batch."


def _findings(readings: list[Reading], early: list[Reading], forecasts: dict[str, Forecast]) -> Iterator[Finding]:
    pools = [reading for reading in readings if reading.looks_preallocated]
    true = [reading for reading in readings if reading.used_bytes and not reading.looks_preallocated]
    disagree = len({(reading.gpu, reading.batch) for reading in true}) > 1 and _disagree(true)
    if pools:
        yield _pool_finding(pools)
    elif not disagree and all(each.per_sample_bytes is None for each in forecasts.values()):
        yield Finding(
            code="too-few-readings",
            severity="info",
            message="Memory is a fixed part plus a part per sample, and one batch size cannot tell the two apart.",
            fix="Add readings of runs that worked at two batch sizes, far apart and on one card.",
        )
    for failure in early:
        expected = _expected(forecasts[failure.gpu])
        yield Finding(
            code="fails-too-early",
            severity="error",
            message=f"The job fails {_at(failure)}, where the other readings say that {expected} or more should fit.",
            fix="One of the four suspects below is likely at work. Each has the experiment that tells it apart.",
        )
    if disagree:
        yield Finding(
            code="readings-disagree",
            severity="warning",
            message="No one fixed part and part per sample give all these readings, so the runs differ in more.",
            fix="Read the framework's own peak, not nvidia-smi, at two batch sizes on each card. Then see below.",
        )
    if early or disagree:
        for code, claim, experiment in _SUSPECTS:
            yield Finding(code=code, severity="info", message=claim, fix=experiment)


def _disagree(true: list[Reading]) -> bool:
    if len({reading.batch for reading in true}) > 1:
        return fit_line(true) is None
    sizes = [reading.used_bytes or 0 for reading in true]
    return max(sizes) > 1.1 * min(sizes)


def _pool_finding(pools: list[Reading]) -> Finding:
    shares = ", ".join(
        dict.fromkeys(f"{(each.used_bytes or 0) / each.capacity_bytes:.0%} of {each.gpu}" for each in pools)
    )
    message = (
        f"The job holds {shares}. TensorFlow takes nearly all of a card at the start, and JAX 75%, whatever the batch. "
        "A reading that ignores the batch says nothing of the memory per sample: a larger card only seems to need more."
    )
    if line := fit_line(pools):
        message += (
            f" If preallocation was off, they are true: {format_bytes(line.fixed_bytes)} fixed and "
            f"{format_bytes(line.per_sample_bytes)} a sample. A reading at a small batch would settle it."
        )
    return Finding(code="preallocated-pool", severity="warning", message=message, fix=_SHOW_TRUE_USE)


def _at(reading: Reading) -> str:
    return f"at batch {reading.batch} on {reading.gpu}"
