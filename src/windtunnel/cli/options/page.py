"""The page that a command can write beside its report."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.cli.command_line import CommandLine
from windtunnel.core.results.cost import CostReport
from windtunnel.core.results.run import RunReport
from windtunnel.render.files import check_output_path, write_whole

HtmlOption = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Also write the report as a web page that works offline."),
]


def check_page_path(path: Path | None) -> None:
    if path:
        check_output_path("--html", path, ".html", ".htm")


def write_page(path: Path | None, report: RunReport | CostReport, line: CommandLine) -> None:
    if not path:
        return
    from windtunnel.render.html import cost_page, run_page  # Late, since Jinja is slow to import.

    command = shlex.join(["windtunnel", *line.without("--html", "--json").words])
    page = cost_page(report, command) if isinstance(report, CostReport) else run_page(report, command)
    write_whole("--html", path, page.encode())
