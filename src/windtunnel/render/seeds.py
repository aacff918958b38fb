"""The report of `seeds`, for a terminal and for a paper."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from windtunnel.core.paths import place
from windtunnel.core.results.seeds import PairedComparison, SeedRun, SeedsReport, Spread
from windtunnel.render.terminal import make_console, plain, print_findings

_SEEDING = {
    "placeholder": "passed through {seed}",
    "outside": "set from outside, for Python, NumPy and torch",
    "override": "set from outside, and mixed into the script's own",
}
_PICKS = {"last": "last", "min": "lowest", "max": "highest"}
_NO_VALUE = {"nan": "diverged", "no-metric": "no value", "failed": "failed", "unfinished": "unfinished"}
_LATEX_ESCAPES = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclass(frozen=True)
class _Style:
    """How one form writes text, a number, and the two together."""

    text: Callable[[str], str] = str
    math: Callable[[str], str] = str


def _latex_text(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(mark, mark) for mark in text).replace("--", "-{}-")


def _latex_math(text: str) -> str:
    return "$" + re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text).replace("±", r"\pm") + "$"


_PLAIN = _Style()
_MARKDOWN = _Style(lambda text: re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text))
_LATEX = _Style(_latex_text, _latex_math)


def show_seeds(console: Console, report: SeedsReport) -> None:
    for line in _answer(report):
        console.print(line)
    console.print()
    console.print(_runs_table(report))
    console.print()
    if report.findings:
        print_findings(console, report.findings)
        console.print()
    for label, text in _details(report):
        console.print(plain(f"{label:<9} ", "dim") + plain(text), soft_wrap=True)


def show_markdown(console: Console, report: SeedsReport) -> None:
    print_findings(make_console(stderr=True), report.findings)
    header, *rows = _paper_rows(report, _MARKDOWN)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---", "---:", "---:", "---:"], *rows)]
    console.print(plain("\n".join([*lines, "", _caption(report, _MARKDOWN)])), soft_wrap=True)


def show_latex(console: Console, report: SeedsReport) -> None:
    print_findings(make_console(stderr=True), report.findings)
    header, *rows = (rf"    {' & '.join(row)} \\" for row in _paper_rows(report, _LATEX))
    lines = [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{_caption(report, _LATEX)}}}",
        r"  \begin{tabular}{lrrr}",
        *(r"    \hline", header, r"    \hline", *rows, r"    \hline"),
        r"  \end{tabular}",
        r"\end{table}",
    ]
    console.print(plain("\n".join(lines)), soft_wrap=True)


def _answer(report: SeedsReport) -> list[Text]:
    if report.versus is None or report.comparison is None:
        return [plain(f"{report.metric}: {_describe(report)}", "bold")]
    lines = [plain(_verdict(report, report.comparison), "bold")]
    lines += map(plain, filter(None, [_test_line(report.comparison), _seeds_line(report.comparison)]))
    return [*lines, Text(), plain(f"baseline  {_describe(report)}"), plain(f"versus    {_describe(report.versus)}")]


def _describe(spread: Spread | SeedsReport) -> str:
    if spread.mean is None:
        return "no run gave a value"
    if spread.interval is None:
        return f"{spread.mean:.6g} from only 1 of {len(spread.runs)} seeds, so no spread"
    low, high = (_rounded(end, spread.std) for end in spread.interval)
    seeds = f"{spread.count}" if spread.count == len(spread.runs) else f"only {spread.count} of {len(spread.runs)}"
    return f"{_mean_and_std(spread)} over {seeds} seeds; 95% interval of the mean {low} to {high}"


def _verdict(report: SeedsReport, test: PairedComparison) -> str:
    assert report.versus
    setting = shlex.join(report.versus.arguments)
    if test.significant is None or test.difference is None:
        why = "fewer than two seeds have a value under both" if test.pairs < 2 else "the seed changes nothing"
        return f"No verdict on {setting}: {why}, so there is no seed noise to judge by."
    left_out = len(report.runs) - test.pairs
    scope = f"Leaving out {left_out} of {len(report.runs)} seeds, which could reverse it, the" if left_out else "The"
    size = _rounded(abs(test.difference), _margin(test))
    change = f"{size} {'higher' if test.difference > 0 else 'lower'}" if test.difference else "the same"
    judged = "beyond" if test.significant else "within"
    return f"{scope} difference is {judged} seed noise: {report.metric} is {change} with {setting}."


def _test_line(test: PairedComparison) -> str | None:
    if test.interval is None or test.p_value is None:
        return None
    low, high = (_rounded(end, _margin(test)) for end in test.interval)
    return f"Paired t-test on {test.pairs} seeds: {_p(test.p_value)}; 95% interval of the difference {low} to {high}."


def _seeds_line(test: PairedComparison) -> str | None:
    if test.significant is None or not _margin(test):
        return None
    if test.seeds_needed is None:
        return "That does not show them equal, but a difference this small would take over 10,000 seeds to settle."
    needed = f"about {test.seeds_needed:,} seeds in all detect a difference this size 4 times in 5"
    if test.significant:
        return f"To confirm it: {needed}." if test.seeds_needed > test.pairs else None
    return f"That does not show them equal. To settle it: {needed}."


def _runs_table(report: SeedsReport) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("seed", *(("baseline", "versus", "difference") if report.versus else (report.metric,))):
        table.add_column(plain(heading), justify="right", overflow="fold")
    for index, run in enumerate(report.runs):
        cells = [Text(str(run.seed)), _cell(run)]
        if report.versus:
            other = report.versus.runs[index]
            change = "" if run.value is None or other.value is None else f"{other.value - run.value:+.4g}"
            cells += [_cell(other), Text(change)]
        table.add_row(*cells)
    return table


def _cell(run: SeedRun) -> Text:
    return Text(_NO_VALUE[run.status], "red") if run.value is None else Text(f"{run.value:.7g}")


def _details(report: SeedsReport) -> list[tuple[str, str]]:
    details = []
    if run := next((run for run in report.every_run if run.value is not None), None):
        details.append(("Value", f"the {_PICKS[report.pick]} of each run; seed {run.seed} gave `{run.read_from}`"))
    if report.std is not None and not report.versus:
        details.append(
            ("Paper", f"{_mean_and_std(report)}, or {_latex_math(_mean_and_std(report))} (mean ± sample SD)")
        )
    reused = sum(run.reused for run in report.every_run)
    earlier = f"; {reused} of {len(report.every_run)} runs are from before (--fresh starts anew)" if reused else ""
    details += [("Seeds", _SEEDING[report.seeding]), ("Python", report.python)]
    return [*details, ("Study", place(report.study, None) + earlier)]


def _paper_rows(report: SeedsReport, style: _Style) -> list[list[str]]:
    settings: list[tuple[str, Spread | SeedsReport]] = [("Baseline", report)]
    if report.versus:
        settings.append((shlex.join(report.versus.arguments), report.versus))
    rows = [["Setting", style.text(report.metric), style.text("95% CI"), "Seeds"]]
    for name, spread in settings:
        count = str(spread.count) if spread.count == len(spread.runs) else f"{spread.count} of {len(spread.runs)}"
        figure = "n/a" if spread.mean is None else style.math(_mean_and_std(spread))
        rows.append([style.text(name), figure, _bracketed(spread.interval, spread.std, style), count])
    if (test := report.comparison) and test.interval and test.difference is not None:
        difference = style.math(_rounded(test.difference, _margin(test)))
        rows.append(["Difference", difference, _bracketed(test.interval, _margin(test), style), str(test.pairs)])
    return rows


def _caption(report: SeedsReport, style: _Style) -> str:
    caption = f"Mean {style.math('±')} sample standard deviation across seeds, with the "
    caption += style.text("95% t interval of the mean.")
    if report.pick != "last":
        caption += f" Each run counts with its {_PICKS[report.pick]} value."
    if report.comparison and report.comparison.p_value is not None:
        caption += f" Two-sided paired t-test: {style.math(_p(report.comparison.p_value))}."
    if missing := [_NO_VALUE[run.status] for run in report.every_run if run.value is None]:
        caption += f" Runs left out: {', '.join(f'{missing.count(kind)} {kind}' for kind in sorted(set(missing)))}."
    return caption


def _bracketed(interval: tuple[float, float] | None, noise: float | None, style: _Style) -> str:
    return style.math(f"[{', '.join(_rounded(end, noise) for end in interval)}]") if interval else "n/a"


def _mean_and_std(spread: Spread | SeedsReport) -> str:
    assert spread.mean is not None
    mean = _rounded(spread.mean, spread.std)
    return mean if spread.std is None else f"{mean} ± {_rounded(spread.std, spread.std)}"


def _margin(test: PairedComparison) -> float:
    return (test.interval[1] - test.interval[0]) / 2 if test.interval else 0.0


def _rounded(value: float, noise: float | None) -> str:
    """To the place of the second significant digit of its noise."""
    if not noise:
        return f"{value:.6g}"
    decimals = 1 - int(f"{noise:.1e}".partition("e")[2])
    value = round(value, decimals) + 0.0  # Adding turns -0.0 into 0.0.
    if value and not 1e-4 <= abs(value) < 1e9 and not -6 <= decimals <= 6:
        return f"{value:.{max(math.floor(math.log10(abs(value))) + decimals, 0)}e}"
    return f"{value:.{max(decimals, 0)}f}"


def _p(p_value: float) -> str:
    if p_value < 0.001:
        return "p < 0.001"
    # Rounding must not carry it onto the line that the verdict is drawn at.
    return f"p = {p_value:.4f}" if f"{p_value:.2g}" == "0.05" else f"p = {p_value:.2g}"
