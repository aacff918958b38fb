"""Brings each run of a study to an outcome: from its folder if it has ended, else by running it."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix
from windtunnel.core.units.numbers import format_seconds
from windtunnel.diagnose.seeds import slurm
from windtunnel.diagnose.seeds.gpus import Gpu, visible_gpus
from windtunnel.diagnose.seeds.local import run_locally
from windtunnel.diagnose.seeds.orders import Run, make_order, plan_runs
from windtunnel.diagnose.seeds.outcome import Outcome, read_outcome
from windtunnel.diagnose.seeds.records import Order
from windtunnel.diagnose.seeds.request import Request
from windtunnel.runtime import Interpreter

Tell = Callable[[str], None]
"""Takes a line of progress."""

_RUNS_TO_DOUBT_THE_METRIC = 2


class Conductor:
    def __init__(self, request: Request, study: Path, python: Interpreter, tell: Tell) -> None:
        self._request, self._study, self._python, self._tell = request, study, python, tell
        self._runs = plan_runs(request, study)
        self._outcomes: dict[Run, Outcome] = {}
        self.findings: list[Finding] = []

    def conduct(self, lock: int) -> list[Outcome]:
        # The queue is asked first: a job that leaves it a moment later has its ending seen below.
        queued = slurm.still_queued([run for run in self._runs if not run.folder.ending()])
        self._reuse_ended()
        queued = [run for run in queued if run not in self._outcomes]
        waiting = [run for run in self._runs if run not in self._outcomes and run not in queued]
        if self._outcomes and (waiting or queued):
            self._tell(f"Resuming {self._study}: {len(self._outcomes)} of {len(self._runs)} runs have ended.")
        if self._request.sbatch is None:
            self._run_here(waiting, lock)
        elif waiting:
            if not slurm.asks_for_gpu(self._request.sbatch):
                self._tell('No GPU is asked for. If the runs need one, add --sbatch "--gpus=1".')
            slurm.submit(waiting, self._order, self._study, self._request.sbatch, self._request.jobs)
            queued += waiting
        self._await_cluster(queued)
        return [self._outcomes.get(run) or read_outcome(run, self._request) for run in self._runs]

    def _reuse_ended(self) -> None:
        for run in self._runs:
            if (ending := run.folder.ending()) and not ending.was_killed:
                outcome = read_outcome(run, self._request, reused=True)
                if not (self._request.retry_failed and outcome.result.status in ("failed", "no-metric")):
                    self._outcomes[run] = outcome

    def _run_here(self, waiting: list[Run], lock: int) -> None:
        jobs = min(self._request.jobs or 1, len(waiting))
        gpus = visible_gpus() if self._request.is_parallel and waiting else []
        self.findings += _gpu_findings(gpus, jobs)
        ids = [gpu.id for gpu in gpus] if len(gpus) > 1 else []
        worthwhile = map(self._announce, itertools.takewhile(lambda _: not self._metric_is_in_doubt(), waiting))
        with contextlib.closing(run_locally(worthwhile, self._order, jobs=jobs, gpus=ids, lock=lock)) as ended:
            for run in ended:
                self._record(run)

    def _await_cluster(self, queued: list[Run]) -> None:
        if not queued:
            return
        names = sorted({str(order.slurm_name) for run in queued if (order := run.folder.order())})
        self._tell(
            f"Waiting for Slurm, which has {len(queued)} of the runs. They go on if you leave, and the same command "
            "collects them. "
            f"To cancel them: {'; '.join(f'scancel --name={name}' for name in names)}"
        )
        for run in slurm.await_runs(queued):
            self._record(run)

    def _metric_is_in_doubt(self) -> bool:
        """A misspelt name should not cost a whole study."""
        statuses = [outcome.result.status for outcome in self._outcomes.values()]
        return statuses.count("no-metric") >= _RUNS_TO_DOUBT_THE_METRIC and not {"ok", "nan"} & set(statuses)

    def _order(self, run: Run, gpu: str | None = None) -> Order:
        return make_order(run, self._request, self._python, gpu)

    def _announce(self, run: Run) -> Run:
        self._tell(f"{run.label}: started, with its output in {run.folder.log}")
        return run

    def _record(self, run: Run) -> None:
        outcome = self._outcomes[run] = read_outcome(run, self._request)
        result = outcome.result
        said = result.reason or f"{self._request.metric.name} {result.value:.6g}"
        took = "" if result.seconds is None else f"{format_seconds(result.seconds)}, "
        self._tell(f"{run.label}: {said} ({took}{len(self._outcomes)} of {len(self._runs)})")


def _gpu_findings(gpus: list[Gpu], jobs: int) -> list[Finding]:
    findings = []
    if 0 < len(gpus) < jobs:
        message = f"{jobs} runs at a time shared {len(gpus)} GPU{'s' * (len(gpus) > 1)}, and so its memory and speed."
        findings.append(Finding(code="gpu-shared", severity="info", message=message))
    if len(models := {gpu.model for gpu in gpus[:jobs]}) > 1:
        findings.append(
            Finding(
                code="mixed-gpus",
                severity="warning",
                message=f"The runs were spread over different cards ({', '.join(sorted(map(str, models)))}), "
                "which round differently, so the spread is not the seeds' alone.",
                fix=Fix("List cards of one model in CUDA_VISIBLE_DEVICES."),
            )
        )
    return findings
