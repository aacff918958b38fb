"""The runs of a study, and the command and environment of each."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from windtunnel.diagnose.seeds.records import Order, RunFolder
from windtunnel.diagnose.seeds.request import Request
from windtunnel.runtime import Interpreter

_PLACEHOLDER = re.compile(r"(?<!\$)\{(seed|dir)\}")  # `${seed}` is Hydra's.
LINGER_SECONDS = 30.0  # What a script leaves running may be uploading its logs.


@dataclass(frozen=True)
class Run:
    seed: int
    added: tuple[str, ...]
    """The arguments of `--versus`. Empty for the baseline."""
    folder: RunFolder

    @property
    def label(self) -> str:
        return f"seed {self.seed}" + (" (versus)" if self.added else "")

    def fill(self, text: str) -> str:
        values = {"seed": str(self.seed), "dir": str(self.folder.files)}
        return _PLACEHOLDER.sub(lambda match: values[match[1]], text)


def plan_runs(request: Request, study: Path) -> list[Run]:
    """Seed by seed, so that a study cut short has whole pairs."""
    settings = [(), request.versus] if request.versus else [()]
    return [
        Run(seed, added, RunFolder(study / _setting_name(added) / f"seed-{seed}"))
        for seed in request.seeds
        for added in settings
    ]


def _setting_name(added: tuple[str, ...]) -> str:
    if not added:
        return "baseline"
    readable = "-".join(re.findall(r"[A-Za-z0-9.]+", " ".join(added)))[:40]
    return f"versus-{readable}-{hashlib.sha256(json.dumps(added).encode()).hexdigest()[:8]}"


def make_order(run: Run, request: Request, python: Interpreter, gpu: str | None = None) -> Order:
    job = replace(request.job, arguments=tuple(map(run.fill, request.job.arguments + run.added)))
    environment = {
        "WINDTUNNEL_SEED": str(run.seed),
        "WINDTUNNEL_RUN_DIR": str(run.folder.files),
        "WINDTUNNEL_STARTED_IN": os.getcwd(),
        "WINDTUNNEL_SEEDING": request.seeding,
        # Or the log would have standard error ahead of earlier output, and lose the last lines in a crash.
        "PYTHONUNBUFFERED": "1",
    }
    if request.seeding != "placeholder" and "PYTHONHASHSEED" not in os.environ:
        environment["PYTHONHASHSEED"] = str(run.seed)
    if not job.is_python:
        environment["PATH"] = python.search_path(os.environ.get("PATH", os.defpath))
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return Order(
        command=job.command(python.path),
        directory=os.getcwd(),
        environment=environment | {name: run.fill(value) for name, value in job.environment.items()},
        metric_file=metric_path(run, request),
        alone=not request.is_parallel,
        time_limit_seconds=request.time_limit_seconds,
        linger_seconds=LINGER_SECONDS,
    )


def metric_path(run: Run, request: Request) -> str | None:
    return request.metric_file and os.path.abspath(os.path.expanduser(run.fill(request.metric_file)))
