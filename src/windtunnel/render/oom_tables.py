"""The tables of the `oom` report: a snapshot's holders, and readings with what follows from them."""

import re
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from windtunnel.core.results.oom import Forecast, Growth, Holder, Reading, Site, SnapshotSummary
from windtunnel.core.units.numbers import format_bytes
from windtunnel.render.columns import print_table
from windtunnel.render.terminal import place, plain

_HOLDER_ROWS = 10
_GROWTH_ROWS = 5
_LEVELS = "▁▂▃▄▅▆▇█"


def print_snapshot(console: Console, snapshot: SnapshotSummary) -> None:
    among = f" (of {snapshot.device_count} in the snapshot)" if snapshot.device_count > 1 else ""
    moment = "at the peak" if snapshot.event_count else "when it was taken"
    sizes = f"{format_bytes(snapshot.peak_bytes)} in tensors, {format_bytes(snapshot.reserved_at_peak_bytes)} reserved"
    console.print(Text(f"\nGPU {snapshot.device}{among} {moment}: {sizes}", "bold"))
    _print_holders(console, snapshot.holders, _HOLDER_ROWS)
    if not snapshot.event_count:
        return
    span = f"{format_bytes(snapshot.start_bytes)} at the start, {format_bytes(snapshot.end_bytes)} at the end"
    console.print(Text(f"\nOver {snapshot.event_count:,} events: {span}", "bold"))
    if snapshot.peak_bytes and not console.options.ascii_only:
        levels = (_LEVELS[round(7 * held / snapshot.peak_bytes)] for held in snapshot.timeline_bytes)
        console.print(Text("  " + "".join(levels), "blue"), soft_wrap=True)
    if snapshot.growth:
        console.print(Text("\nWhat grew: made during the recording and kept", "bold"))
        _print_holders(console, snapshot.growth, _GROWTH_ROWS)


def print_readings(console: Console, readings: list[Reading], forecasts: list[Forecast]) -> None:
    console.print()
    print_table(console, ["GPU", "Batch", "Reading", "Of the card", "Reading / batch"], map(_reading_row, readings))
    console.print()
    print_table(console, ["GPU", "Fixed part", "Per sample", "<Largest batch"], map(_forecast_row, forecasts))


def _reading_row(reading: Reading) -> list[str]:
    used, batch = reading.used_bytes, f"{reading.batch:,}"
    if used is None:
        return [reading.gpu, batch, "failed", "", ""]
    share = f"{used / reading.capacity_bytes:.0%}{', a pool?' * reading.looks_preallocated}"
    return [reading.gpu, batch, format_bytes(used), share, format_bytes(used / reading.batch)]


def _forecast_row(forecast: Forecast) -> list[str]:
    parts = ("?" if part is None else format_bytes(part) for part in (forecast.fixed_bytes, forecast.per_sample_bytes))
    return [forecast.gpu, *parts, _largest_batch(forecast)]


def _largest_batch(forecast: Forecast) -> str:
    if forecast.largest_batch_range is None:
        return f"should be {forecast.batch_at_least:,} or more" if forecast.batch_at_least else "?"
    low, high = forecast.largest_batch_range
    if high == 0:
        return "not even 1"
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _print_holders(console: Console, holders: Sequence[Holder], rows: int) -> None:
    total = sum(holder.size_bytes for holder in holders)
    table = Table(box=None, header_style="dim")
    for heading in ("Size", "Share", "Blocks"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Allocated at", overflow="fold")

    def add(some: Sequence[Holder], where: str) -> None:
        size, count = sum(each.size_bytes for each in some), sum(each.block_count for each in some)
        table.add_row(format_bytes(size), f"{size / (total or 1):.0%}", f"{count:,}", plain(where))

    # A last row for one more would take the room of that one.
    rows += len(holders) == rows + 1
    for holder in holders[:rows]:
        add([holder], _describe(holder.site) + ", piling up" * (isinstance(holder, Growth) and holder.steady))
    if rest := holders[rows:]:
        add(rest, f"{len(rest):,} more")
    console.print(table)


def _describe(site: Site) -> str:
    if site.file is None:
        return site.label
    file = re.split(r"(?:site|dist)-packages[/\\]", site.file)[-1]
    caller = f", from {place(site.caller_file, site.caller_line)}" if site.caller_file else ""
    return f"{place(file, site.line)} in {site.label}{caller}"
