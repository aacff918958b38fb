"""The `oom` report in a terminal."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from windtunnel.core.results.oom import ExplainedFailure, OomReport, PartName
from windtunnel.core.units.numbers import format_bytes
from windtunnel.render.columns import print_commands, print_with_commands
from windtunnel.render.oom_tables import print_readings, print_snapshot
from windtunnel.render.terminal import place, plain

_BAR_CELLS = 60
_FRAMEWORKS = {"pytorch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}
# Each part has a mark as well as a colour, so that the bar reads the same when pasted.
_PARTS: dict[PartName, tuple[str, str, str]] = {
    "tensors": ("#", "blue", "the job's tensors"),
    "idle": ("=", "yellow", "reserved by the job but idle"),
    "own-overhead": ("+", "cyan", "this process, outside its allocator: context and libraries"),
    "other-processes": ("x", "red", "other processes"),
    "outside": ("x", "magenta", "outside the job's allocator: context, libraries and other processes"),
    "unaccounted": ("?", "dim", "not shown by the report"),
    "free": (".", "green", "free"),
}


def show_oom(console: Console, report: OomReport) -> None:
    cause = report.cause
    if report.failure or report.failure_count:
        hedge = "" if cause.certain or cause.kind == "unknown" else " (likely)"
        console.print(Text(f"Cause: {cause.kind}{hedge}", "bold"))
    console.print(plain(cause.summary))
    if report.failure:
        if report.failure.file:
            console.print(plain(f"It failed at {place(report.failure.file, report.failure.line)}."))
        _print_failure(console, report.failure, report.failure_count)
    if report.snapshot:
        print_snapshot(console, report.snapshot)
    if report.readings:
        print_readings(console, report.readings, report.forecasts)
    for finding in report.findings:
        if finding.message == cause.summary and finding.fix:
            advice, *commands = finding.fix.split("\n")
            console.print(Text("\nWhat to do", "bold green"))
            console.print(Padding(plain(advice), (0, 0, 0, 2), expand=False))
            print_commands(console, commands, indent=4)
        else:
            print_with_commands(console, finding)


def _print_failure(console: Console, failure: ExplainedFailure, count: int) -> None:
    facts = [
        failure.framework and f"{_FRAMEWORKS[failure.framework]} {failure.versions or ''}".strip(),
        failure.device is not None and f"GPU {failure.device}",
        failure.capacity_bytes and f"{format_bytes(failure.capacity_bytes)} card",
        failure.limit_bytes and f"limited to {format_bytes(failure.limit_bytes)}",
        count > 1 and f"one of {count:,} reports",
    ]
    if heading := ", ".join(fact for fact in facts if isinstance(fact, str)):
        console.print(Text(f"\n{heading}", "bold"))
    if not failure.parts:
        return
    total = sum(part.size_bytes for part in failure.parts)
    cells = max(min(_BAR_CELLS, console.width - 4), 10)
    console.print(_bar(failure, total, cells))
    legend = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right"):
        legend.add_column(justify=justify, no_wrap=True)
    legend.add_column(overflow="fold")
    for part in failure.parts:
        mark, colour, meaning = _PARTS[part.name]
        share = part.size_bytes / (failure.capacity_bytes or total)
        legend.add_row(Text(f" {mark}", colour), format_bytes(part.size_bytes), f"{share:.0%}", meaning)
    if failure.requested_bytes:
        share = failure.requested_bytes / (failure.capacity_bytes or total)
        legend.add_row("", format_bytes(failure.requested_bytes), f"{share:,.0%}", Text("asked for", "bold"))
    console.print(legend)


def _bar(failure: ExplainedFailure, total: int, cells: int) -> Text:
    bar, reached = Text("["), 0
    for part in failure.parts:
        mark, colour, _ = _PARTS[part.name]
        reached += part.size_bytes
        bar.append(mark * (round(cells * reached / total) + 1 - len(bar)), colour)
    return bar.append("]")
