"""The options that `run` and `plan` share."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, NoReturn

from msgspec.structs import replace
from rich.console import Console

from windtunnel.analysis.memory.profile import profile_step
from windtunnel.cli.answer import JsonOption, answer, invocation
from windtunnel.cli.command_line import CommandLine
from windtunnel.cli.options import script as shared
from windtunnel.cli.options.compare import CompareOptions
from windtunnel.cli.options.cost import CostOptions, LengthOptions
from windtunnel.cli.options.files import RehearsalFiles
from windtunnel.cli.options.gpu import GpuFileOption, GpuOption
from windtunnel.cli.options.groups import Text, option
from windtunnel.core.errors import InputError
from windtunnel.core.hardware import Gpu
from windtunnel.core.hardware.choice import choose_gpu
from windtunnel.core.hardware.links import Interconnect, parse_interconnect
from windtunnel.core.results.plan import PlanReport
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal import OLDEST_TORCH, Setup, parse_steps
from windtunnel.rehearsal.attempt import Output
from windtunnel.rehearsal.calibration import calibrate
from windtunnel.rehearsal.fit.largest import Search
from windtunnel.rehearsal.inquiry import Inquiry, conduct
from windtunnel.rehearsal.policy import read_policy
from windtunnel.rehearsal.rehearse import Rehearsed
from windtunnel.rehearsal.trying import CHANGES, parse_changes
from windtunnel.rehearsal.world import World
from windtunnel.render.compare import show_comparison
from windtunnel.render.next_steps import NextStep, print_next
from windtunnel.render.plan import show_plan
from windtunnel.render.progress import shown_progress
from windtunnel.render.run import show_run
from windtunnel.runtime import Interpreter, Job, find_interpreter

_general = partial(option, "Options")
_ranks = partial(option, "Many GPUs")
_advice = partial(option, "Searching and advice")
_TRY = f"Rehearse again with this change, and compare. Several are applied together: {', '.join(CHANGES)}."
_FIT = "Find the largest value of this argument that fits: --fit=--batch-size, --fit=key= or --fit={}."
_LINKS = "What joins them, such as pcie, nvlink+efa or 400Gb/s a node. Default: the card's usual links."


@dataclass(frozen=True)
class RehearsalOptions:
    gpu: GpuOption = None
    gpu_file: GpuFileOption = None
    steps: Annotated[str, _general("auto|N|all", "Until memory is steady, at most N steps, or the whole script.")] = (
        "auto"
    )
    detail: Annotated[bool, _general(None, "Show every finding, and more modules and lines.", "--detail")] = False
    as_json: JsonOption = False
    files: RehearsalFiles = field(default_factory=RehearsalFiles)
    calibration: Annotated[Path | None, _general("FILE", "Scale times by what `measure --save` found.")] = None
    python: shared.PythonOption = None
    allow_write: shared.AllowWriteOption = None
    time_limit: shared.TimeLimitOption = None
    host_memory: shared.HostMemoryOption = None
    fit: Annotated[Text, _advice("OPTION", _FIT)] = None
    fit_max: Annotated[int | None, _advice("N", "Search no higher than this.", min=1)] = None
    changes: Annotated[list[str] | None, _advice("CHANGE", _TRY, "--try", choices=CHANGES)] = None
    fail_on: Annotated[Text, _advice("LEVEL", "Exit with 1 on a `warning` or an `error`. Default: never.")] = None
    ignore: Annotated[list[str] | None, _advice("CODE", "Leave out these findings. May be repeated.")] = None
    gpus: Annotated[int | None, _ranks("N", "How many, each with a rank as torchrun starts it. Default: 1.")] = None
    gpus_per_node: Annotated[int | None, _ranks("N", "How many of them share a machine. Default: up to 8.")] = None
    rank: Annotated[int, _ranks("N", "The rank to rehearse, such as a pipeline stage's.")] = 0
    interconnect: Annotated[Text, _ranks("LINKS", _LINKS)] = None
    length: LengthOptions = field(default_factory=LengthOptions)
    comparing: CompareOptions = field(default_factory=CompareOptions)
    money: CostOptions = field(default_factory=CostOptions)

    @cached_property
    def interpreter(self) -> Interpreter:
        return find_interpreter(self.python, oldest_torch=OLDEST_TORCH)

    @property
    def search(self) -> Search | None:
        if self.fit is None and self.fit_max is not None:
            raise InputError("--fit-max bounds a search. Say what to search with --fit, as in --fit=--batch-size.")
        return None if self.fit is None else Search(self.fit, self.fit_max)

    def rehearse(self, job: Job, search: Search | None, world: World, output: Output) -> tuple[RunReport, Rehearsed]:
        inquiry = self._read(job, search, world)
        with shown_progress() as progress:
            report, rehearsed = conduct(inquiry, output, progress)
        if self.files.html or invocation.get().results is not None:  # A notebook shows the page too.
            seen = rehearsed.seen
            report = replace(report, profile=profile_step(seen.entries, seen.steps, rehearsed.setup.gpu))
        return report, rehearsed

    def answer(self, report: RunReport, rehearsed: Rehearsed, line: CommandLine, steps: list[NextStep]) -> NoReturn:
        """`line` is shown on the page."""

        def show(console: Console, report: RunReport) -> None:
            if isinstance(report, PlanReport):
                show_plan(console, report)
            if report.compare:
                show_comparison(console, report)
            if not report.compare or self.detail or self.changes or self.fail_on:
                show_run(console, report, detail=self.detail)
            print_next(console, *steps)

        answer(line.command, report, show, as_json=self.as_json, files=self.files.writers(report, rehearsed, line))

    def _read(self, job: Job, search: Search | None, world: World) -> Inquiry:
        self.files.check()
        changes, policy = parse_changes(self.changes), read_policy(job.script, self.fail_on, self.ignore)
        gpu = choose_gpu(policy.gpu if self.gpu is None and self.gpu_file is None else self.gpu, self.gpu_file)
        gpu = calibrate(gpu, self.calibration) if self.calibration else gpu
        setup = Setup(
            job=job,
            world=world,
            gpu=gpu,
            interconnect=self._read_interconnect(gpu),
            steps=parse_steps(self.steps),
            limits=shared.make_limits(self.time_limit, self.host_memory),
            allow_write=tuple(self.allow_write or ()),
            terms=self.money.read(self.length),
            interpreter=self.interpreter,
        )
        comparison = self.comparing.read(setup, search)
        if comparison and self.calibration:
            raise InputError("A calibration holds for one card. Leave it out to compare cards.")
        return Inquiry(setup, search, comparison, changes, policy)

    def _read_interconnect(self, gpu: Gpu) -> Interconnect:
        interconnect = parse_interconnect(self.interconnect)
        if interconnect.node == "nvlink" and not gpu.nvlink_bytes_per_second:
            raise InputError(f"{gpu.id} has no NVLink. Leave nvlink out of --interconnect.")
        return interconnect
