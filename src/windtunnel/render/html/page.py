"""Fills the page's template."""

import linecache
from datetime import date
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
from msgspec.structs import asdict, replace

from windtunnel.core.results.cost import CostReport
from windtunnel.core.results.plan import PlanReport
from windtunnel.core.results.run import RunReport
from windtunnel.core.units.numbers import format_bytes, format_seconds
from windtunnel.render.advice import show_kernels, show_tried
from windtunnel.render.compare import show_comparison
from windtunnel.render.cost import show_cost
from windtunnel.render.gain import describe_gain
from windtunnel.render.html.blocks import collect
from windtunnel.render.html.charts import CATEGORIES, bars, memory_chart
from windtunnel.render.plan import show_plan
from windtunnel.render.run import show_answer, show_small_print
from windtunnel.render.terminal import place, plain

_LISTED, _LINES_AROUND = 8, 2


def run_page(report: RunReport, command: str = "") -> str:
    """`command` is the line that made the report."""
    memory, time = report.memory, report.time
    parts = {name.removesuffix("_bytes"): size for name, size in asdict(memory.by_category).items()}
    modules = ((each.module or "(outside any module)", each.size_bytes, "") for each in memory.by_module[:_LISTED])
    bare = replace(report, findings=[], assumptions=[])
    return _render(
        report,
        title="Comparison of GPUs" if report.compare else f"Rehearsal on {report.gpu}",
        command=command,
        heading=collect(partial(show_plan, report=report)) if isinstance(report, PlanReport) else [],
        comparison=collect(partial(show_comparison, report=bare)) if report.compare else [],
        answer=collect(partial(show_answer, report=report, detail=False)),
        tried=collect(partial(show_tried, report=report)),
        peak=memory.peak,
        chart=memory_chart(report.profile, memory.capacity_bytes),
        categories=bars(((name.replace("_", " "), parts[name], name) for name in (*CATEGORIES, "cache")), format_bytes),
        modules=bars(modules, format_bytes),
        families=bars(((each.name, each.seconds, "") for each in time.by_family[:_LISTED]), format_seconds),
        kernels=collect(partial(show_kernels, report=report, detail=True)),
        small_print=collect(partial(show_small_print, report=report)),
    )


def cost_page(report: CostReport, command: str = "") -> str:
    blocks = collect(partial(show_cost, report=replace(report, findings=[])))
    lines = ((each.name.replace("-", " "), each.amount or 0, "") for each in report.lines)
    total = report.total or 0
    bill = bars(lines, lambda amount: f"{amount / total:.1%}") if total and len(report.lines) > 1 else []
    return _render(
        report, title="Training budget", command=command, answer=blocks[:-1], bill=bill, small_print=blocks[-1:]
    )


def _render(report: RunReport | CostReport, **sections: Any) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_printable)
    folder = files(__package__)
    template = environment.from_string((folder / "page.html").read_text("utf-8"))
    return template.render(
        style=(folder / "page.css").read_text("utf-8"),
        findings=report.findings,
        today=date.today().isoformat(),
        place=place,
        describe_gain=describe_gain,
        source=_source,
        **sections,
    )


def _printable(value: Any) -> Any:
    return plain(value).plain if type(value) is str else value


def _source(file: str | None, line: int | None) -> list[tuple[int, str]]:
    if file is None or line is None:
        return []
    numbers = range(max(line - _LINES_AROUND, 1), line + _LINES_AROUND + 1)
    return [(number, text.rstrip()) for number in numbers if (text := linecache.getline(file, number))]
