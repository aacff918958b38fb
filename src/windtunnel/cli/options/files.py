"""The files that `run` and `plan` can write beside their report."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from windtunnel.analysis.memory.snapshot import make_snapshot
from windtunnel.analysis.timing import predict_spans
from windtunnel.cli.command_line import CommandLine
from windtunnel.cli.options.groups import option
from windtunnel.cli.options.page import HtmlOption, check_page_path, write_page
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal.rehearse import Rehearsed
from windtunnel.render.files import check_output_path, write_whole
from windtunnel.render.terminal import print_error
from windtunnel.render.timeline import timeline_file

_file = partial(option, "Options", "FILE")


@dataclass(frozen=True)
class RehearsalFiles:
    html: HtmlOption = None
    snapshot: Annotated[Path | None, _file("Write a memory snapshot (.pickle) that PyTorch's viewer opens.")] = None
    timeline: Annotated[Path | None, _file("Write a predicted step (.json) that Perfetto opens.")] = None

    def check(self) -> None:
        check_page_path(self.html)
        if self.snapshot:
            check_output_path("--snapshot", self.snapshot, ".pickle", ".pkl")
        if self.timeline:
            check_output_path("--timeline", self.timeline, ".json")

    def writers(self, report: RunReport, rehearsed: Rehearsed, line: CommandLine) -> list[Callable[[], None]]:
        return [
            partial(write_page, self.html, report, line),
            partial(self._write_snapshot, rehearsed),
            partial(self._write_timeline, report, rehearsed),
        ]

    def _write_snapshot(self, rehearsed: Rehearsed) -> None:
        if self.snapshot:
            snapshot = make_snapshot(rehearsed.seen.entries, rehearsed.setup.gpu)
            write_whole("--snapshot", self.snapshot, pickle.dumps(snapshot, 4))

    def _write_timeline(self, report: RunReport, rehearsed: Rehearsed) -> None:
        setup, seen = rehearsed.setup, rehearsed.seen
        if self.timeline and report.time.unknown_because:
            print_error(f"No timeline was written, because {report.time.unknown_because}.")
        elif self.timeline:
            spans = predict_spans(seen.entries, seen.steps, setup.gpu, interconnect=setup.interconnect)
            write_whole("--timeline", self.timeline, timeline_file(spans, setup.gpu.name))
