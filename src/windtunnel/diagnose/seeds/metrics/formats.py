"""Which reader a file needs."""

import json
from collections.abc import Iterator
from pathlib import Path

from windtunnel.core.units.text import read_chunks, read_lines
from windtunnel.diagnose.seeds.metrics.samples import Metric, NoMetricError, Sample
from windtunnel.diagnose.seeds.metrics.tables import table_samples
from windtunnel.diagnose.seeds.metrics.tensorboard import event_samples
from windtunnel.diagnose.seeds.metrics.text import every_text_sample, pattern_samples, text_samples
from windtunnel.diagnose.seeds.metrics.values import cell_sample, nested_samples

_LARGEST_JSON_BYTES = 256 << 20
_LARGEST_LONE_NUMBER_BYTES = 200


def file_samples(file: Path, metric: Metric, *, every: bool = False) -> Iterator[Sample]:
    """At least those that may be the metric. With `every`, all that the user might have meant."""
    suffix = file.suffix.lower()
    with file.open("rb") as stream:
        if "tfevents" in file.name:
            yield from event_samples(stream)
        elif metric.pattern:
            yield from pattern_samples(read_lines(stream), metric.pattern, metric.name)
        elif suffix in (".csv", ".tsv"):
            yield from table_samples(read_lines(stream))
        elif suffix in (".json", ".jsonl", ".ndjson"):
            if file.stat().st_size > _LARGEST_JSON_BYTES:
                raise NoMetricError(f"{file.name} is over the limit of {_LARGEST_JSON_BYTES >> 20} MiB for JSON")
            yield from _json_samples("".join(read_chunks(stream)), file.name, metric)
        elif every:
            yield from every_text_sample(read_lines(stream))
        else:
            yield from text_samples(read_lines(stream), metric.name)


def lone_number(file: Path, metric: Metric) -> Sample | None:
    """The sample in a file that holds one number and nothing else."""
    if metric.pattern or file.stat().st_size > _LARGEST_LONE_NUMBER_BYTES:
        return None
    with file.open("rb") as stream:
        text = "".join(read_chunks(stream)).strip()
    return cell_sample(metric.name, text, text)


def _json_samples(text: str, file_name: str, metric: Metric) -> Iterator[Sample]:
    """One document, or several in a row as in JSON lines."""
    decoder, end = json.JSONDecoder(), 0
    try:
        while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
            data, end = decoder.raw_decode(text, start)
            yield from nested_samples(data, "" if isinstance(data, dict | list) else metric.name)
    except (ValueError, RecursionError) as error:
        raise NoMetricError(f"{file_name} is not valid JSON: {error}") from None
