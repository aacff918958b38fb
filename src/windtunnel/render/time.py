"""A step's time in the terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from windtunnel.core.results.time import Time, TimeShare
from windtunnel.render.rough import rough_time, time_range, two_digits
from windtunnel.render.terminal import plain

_TOP_SHARES = 3
_BOUNDS = {
    "arithmetic": "matrix products",
    "memory": "memory traffic",
    "host": "the host's launches",
    "communication": "communication",
    "copies": "copies to and from the host",
}


def describe_time(time: Time) -> list[Text]:
    """For the summary on the first screen."""
    if time.step_seconds is None or time.step_seconds_range is None:
        return [plain(f"unknown: {time.unknown_because}")]
    bound = f", mostly {_BOUNDS[time.bound]}" if time.bound else ""
    lines = [plain(f"about {rough_time(time.step_seconds)} a step ({time_range(time.step_seconds_range)}){bound}")]
    if rates := _describe_rates(time):
        lines.append(plain(rates))
    if time.unknown_kernels:
        first, *more = time.unknown_kernels
        others = f" and {len(more)} more" if more else ""
        lines.append(plain(f"or much longer: the time of {first}{others} is unknown", "yellow"))
    if time.starved_step_seconds:
        starved = rough_time(time.starved_step_seconds)
        lines.append(plain(f"{starved} with data loading as slow as on this machine", "yellow"))
    return lines


def show_time(console: Console, time: Time, *, detail: bool) -> None:
    """Where the step goes. Every percentage is of the whole step."""
    if not time.step_seconds or not time.parts:
        return
    parts, top = time.parts, None if detail else _TOP_SHARES
    waits = [
        ("waiting for the host", parts.host_seconds),
        ("waiting for communication", parts.communication_seconds),
        ("waiting for copies", parts.copies_seconds),
    ]
    kinds = [(share.name, share.seconds) for share in time.by_family] + waits
    tables = {
        "Where a step's time goes": sorted(kinds, key=lambda row: -row[1]),
        "Kernel time by module": _rows(time.by_module),
    }
    if detail:
        tables["Kernel time by phase"] = _rows(time.by_phase)
    for title, rows in tables.items():
        console.print(Text(title, "bold"))
        console.print(_table(rows[:top], time.step_seconds))
    console.print()


def _rows(shares: list[TimeShare]) -> list[tuple[str, float]]:
    return [(share.name or "(outside any module)", share.seconds) for share in shares]


def _table(rows: list[tuple[str, float]], step_seconds: float) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", width=10, no_wrap=True)
    table.add_column(justify="right", width=4, no_wrap=True)
    table.add_column(overflow="fold")
    for name, seconds in rows:
        if seconds / step_seconds >= 0.005:
            table.add_row(rough_time(seconds), f"{seconds / step_seconds:.0%}", plain(name))
    return table


def _describe_rates(time: Time) -> str:
    rates = [(time.tokens_per_second, "tokens"), (time.samples_per_second, "samples")]
    words = [f"{two_digits(rate):,.12g} {unit}/s a GPU" for rate, unit in rates if rate][:1]
    if time.mfu is not None:
        words.append(f"MFU {'under 1%' if time.mfu < 0.01 else f'{time.mfu:.0%}'} of the {time.mfu_precision} peak")
    return ", ".join(words)
