"""A rehearsal's report in the terminal. The first screen is the answer."""

import linecache
from collections.abc import Iterator

from msgspec.structs import asdict
from rich.console import Console
from rich.text import Text

from windtunnel.core.results.common import Finding
from windtunnel.core.results.run import Memory, RunReport
from windtunnel.core.units.numbers import format_bytes
from windtunnel.render.advice import show_judgement, show_kernels, show_tried
from windtunnel.render.cost import cost_rows, print_bill
from windtunnel.render.fit import show_fit
from windtunnel.render.guard import describe_guard
from windtunnel.render.host import describe_host
from windtunnel.render.terminal import figures_table, labelled, place, plain, print_findings, under
from windtunnel.render.time import describe_time, show_time
from windtunnel.render.world import describe_ranks

_TOP_FINDINGS, _TOP_HOLDERS, _BAR_WIDTH = 5, 3, 24
_STEP_KINDS = {"optimizer": "optimizer step", "backward": "backward pass", "forward": "forward pass"}
_DOUBTS = {
    "memory-growth": "memory keeps growing",
    "evaluation-accumulates": "evaluation's results may fill it",
    "optimizer-not-reached": "training never began",
    "training-not-reached": "training never began",
    "memory-unsettled": "memory has not settled",
}
_CONDITIONS = {"stage-not-reached": ", as far as it was rehearsed", "guessed-shape": ", if the guessed shapes hold"}
_STOPS = {
    "steady": "until memory was steady",
    "steps": "until the limit on steps",
    "script-ended": "to the end of the script",
    "growth": "while memory kept growing",
    "budget": "without memory settling",
    "failure": "until the script could not go on",
}


def show_run(console: Console, report: RunReport, *, detail: bool = False) -> None:
    console.print()
    show_answer(console, report, detail=detail)
    console.print()
    show_judgement(console, report)
    show_tried(console, report)
    urgent = [each for each in report.findings if detail or each.severity != "info"][
        : None if detail else _TOP_FINDINGS
    ]
    if urgent:
        print_findings(console, urgent)
        console.print()
    _print_peak(console, report.memory, None if detail else _TOP_HOLDERS)
    console.print()
    show_time(console, report.time, detail=detail)
    show_kernels(console, report, detail=detail)
    _print_briefly(console, [each for each in report.findings if each not in urgent])
    show_small_print(console, report)


def show_answer(console: Console, report: RunReport, *, detail: bool) -> None:
    if report.fit:
        show_fit(console, report.fit, report.gpu)
    console.print(_verdict(report))
    console.print(labelled(_summary(report, detail=detail)))
    print_bill(console, report.cost.lines, report.cost.currency, digits=2)


def _print_briefly(console: Console, findings: list[Finding]) -> None:
    if not findings:
        return
    console.print(Text.assemble(("Also found", "bold"), " (--detail gives the fixes)"))
    texts = (": ".join(filter(None, (place(each.file, each.line), each.message))) for each in findings)
    console.print(labelled((f"  {each.code}", text) for each, text in zip(findings, texts, strict=True)))
    console.print()


def _verdict(report: RunReport) -> Text:
    memory, card = report.memory, f"{report.gpu} ({report.gpu_name})"
    card = card if report.gpu_count == 1 else f"{report.gpu_count:,} x {card}"
    codes = {each.code for each in report.findings}
    doubt = "".join(words for code, words in _CONDITIONS.items() if code in codes)
    if memory.fits is None:
        why = next((_DOUBTS[each.code] for each in report.findings if each.code in _DOUBTS), "see the findings")
        return plain(f"No verdict: fits on {card} so far, but {why}.", "bold yellow")
    if not memory.fits:
        return plain(f"Does not fit on {card}{', narrowly' * memory.is_narrow}{doubt}.", "bold red")
    style = "bold yellow" if memory.is_narrow or doubt else "bold green"
    return plain(f"Fits on {card}{', narrowly' * memory.is_narrow}{doubt}.", style)


def _summary(report: RunReport, *, detail: bool) -> Iterator[tuple[str, str | Text]]:
    memory = report.memory
    margin = memory.capacity_bytes - memory.needed_bytes
    needs = f"{format_bytes(memory.needed_bytes)} of the card's {format_bytes(memory.capacity_bytes)}"
    if report.stopped_by == "failure" or (report.stopped_by == "growth" and memory.fits is False):
        need = f"needs over {needs}"
    else:
        need = f"needs {needs}: {format_bytes(abs(margin))} {'to spare' if margin >= 0 else 'too much'}"
    peaks = (
        f"peaks: {format_bytes(memory.peak_allocated_bytes)} allocated, {format_bytes(memory.peak_reserved_bytes)} "
        f"reserved, {format_bytes(memory.peak_process_bytes)} in nvidia-smi"
    )
    yield from under("  Memory", [need, peaks])
    yield from under("  Time", describe_time(report.time))
    if report.ranks:
        yield "  Ranks", describe_ranks(report.ranks, report.gpu_count)
    yield from cost_rows(report.cost)
    if report.host:
        yield "  Host", describe_host(report.host, detail=detail)
    yield "  Seen", _describe_steps(report)


def _describe_steps(report: RunReport) -> str:
    count, stop = report.steps_observed, _STOPS[report.stopped_by]
    if report.step_kind is None or not count:
        return f"no whole step, {stop}"
    kind = _STEP_KINDS[report.step_kind]
    return f"{count:,} {kind}{'' if count == 1 else 'es' if kind.endswith('s') else 's'}, {stop}"


def _print_peak(console: Console, memory: Memory, top: int | None) -> None:
    peak = memory.peak
    console.print(plain(f"At the peak (step {peak.step}, {peak.phase}, {place(peak.file, peak.line)})", "bold"))
    table = figures_table()
    for name, size in sorted(asdict(memory.by_category).items(), key=lambda item: -item[1]):
        if size:
            bar = Text(
                ("#" if console.options.ascii_only else "█") * round(_BAR_WIDTH * size / memory.peak_reserved_bytes),
                "cyan",
            )
            table.add_row(format_bytes(size), name.removesuffix("_bytes").replace("_", " "), bar)
    console.print(table)
    console.print(Text("By module", "bold"))
    table = figures_table()
    for module in memory.by_module[:top]:
        table.add_row(format_bytes(module.size_bytes), plain(module.module or "(outside any module)"))
    console.print(table)
    console.print(Text("By the line that allocated it", "bold"))
    table = figures_table()
    for share in memory.by_line[:top]:
        where = place(share.file, share.line)
        code = plain(linecache.getline(share.file or "", share.line or 0).strip(), "dim")
        code.truncate(
            max(console.width - len(where) - 16, 12), overflow="crop" if console.options.ascii_only else "ellipsis"
        )
        table.add_row(format_bytes(share.size_bytes), plain(where), code)
    console.print(table)


def show_small_print(console: Console, report: RunReport) -> None:
    environment = report.environment
    python = f"{environment.python}, with torch {environment.torch_version}"
    rows = [*under("Assumed", report.assumptions), ("Files", describe_guard(report.guard)), ("Python", python)]
    console.print(labelled(rows), style="dim")
