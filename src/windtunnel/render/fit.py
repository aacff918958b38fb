"""The answer of `--fit`, above the report at the value that it found."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from windtunnel.core.results.fit import Fit
from windtunnel.core.units.numbers import format_bytes
from windtunnel.render.rough import two_digits
from windtunnel.render.terminal import labelled, plain


def show_fit(console: Console, fit: Fit, gpu: str) -> None:
    console.print(_headline(fit, gpu))
    if rows := list(_rows(fit)):
        console.print(labelled(rows))
    console.print()
    console.print(plain(f"With {fit.option} at {fit.reported_value:,}:", "dim"))


def _rows(fit: Fit) -> Iterator[tuple[str, str]]:
    if fit.recommended:
        yield "  Take", _describe_recommended(fit)
    elif fit.largest:
        yield "  Take", "care: no value was found that leaves a tenth of the card free"
    if fit.fixed_bytes is not None and fit.bytes_per_sample is not None:
        fixed, each = format_bytes(fit.fixed_bytes), format_bytes(fit.bytes_per_sample)
        yield "  Memory", f"{fixed} fixed + {each} a sample, before the allocator's slack"
    if fit.projected:
        yield "", f"at that rate the card is full near {two_digits(fit.projected):,.0f} (not rehearsed)"


def _headline(fit: Fit, gpu: str) -> Text:
    option, largest = fit.option, fit.largest
    if largest is None:
        text = {
            "memory": f"No {option} fits on {gpu}, not even 1.",
            "no-effect": f"No largest {option}: it does not change memory.",
            "levels-off": f"No largest {option} on {gpu}: memory stops growing before the card is full.",
        }.get(fit.limited_by, f"No {option} is sure to fit on {gpu}.")
        return plain(text, "bold red" if fit.limited_by in ("memory", "no-effect") else "bold yellow")
    if fit.limited_by == "upper-bound":
        return plain(f"{option} fits on {gpu} at its upper bound, {largest:,}.", "bold green")
    if fit.limited_by == "failure":
        return plain(f"The largest {option} seen to fit on {gpu} is {largest:,}.", "bold yellow")
    beyond = "runs out of memory" if fit.limited_by == "memory" else "may, as memory grows, run out later"
    return plain(f"The largest {option} on {gpu} is {largest:,}: {largest + 1:,} {beyond}.", "bold green")


def _describe_recommended(fit: Fit) -> str:
    needed = next(trial.needed_bytes for trial in fit.trials if trial.value == fit.recommended)
    return f"{fit.recommended:,}, which needs {format_bytes(needed or 0)} and leaves a tenth of the card or more free"
