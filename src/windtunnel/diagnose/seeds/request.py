"""What the user asks of a study, and from that its runs, each with its command and environment."""

import hashlib
import json
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.core.results.seeds import Pick, Seeding
from windtunnel.diagnose.seeds.metrics import Metric
from windtunnel.diagnose.seeds.records import Order, RunFolder
from windtunnel.diagnose.seeds.statistics import MAX_SEEDS
from windtunnel.runtime import Interpreter, Job

DEFAULT_COUNT = 5
_MAX_SEED = 2**32 - 1  # NumPy and PYTHONHASHSEED take no more.
_NEAR_PLACEHOLDER = re.compile(r"(?:\$\{|\{+) *(?:seed|dir) *\}+", re.I)


@dataclass(frozen=True, kw_only=True)
class StudyRequest:
    job: Job
    seeds: tuple[int, ...] = tuple(range(DEFAULT_COUNT))
    metric: Metric
    metric_file: str | None = None
    versus: tuple[str, ...] | None = None
    override_seeds: bool = False
    python: Path | None = None
    study: Path | None = None
    fresh: bool = False
    retry_failed: bool = False
    jobs: int | None = None
    time_limit_seconds: float | None = None
    """For each run."""
    sbatch: dict[str, str | bool] | None = None
    """None runs the study on this machine."""

    def __post_init__(self) -> None:
        self._check_placeholders()
        if self.versus == ():
            raise InputError("--versus is empty. Give it arguments, in quotes.")
        if self.jobs is not None and self.jobs < 1:
            raise InputError("--jobs must be 1 or more.")
        if self.metric_file and self.is_parallel and not self.gives_each_run_its_own(self.metric_file):
            raise InputError(
                f"Runs side by side would overwrite each other's {self.metric_file}. "
                "Have the script write it under {dir}, and put {dir} in --metric-file too."
            )

    @property
    def seeding(self) -> Seeding:
        if self.override_seeds:
            return "override"
        return "placeholder" if any(map(_passes_seed, self.job.words)) else "outside"

    @property
    def is_parallel(self) -> bool:
        return self.jobs > 1 if self.jobs else self.sbatch is not None

    def gives_each_run_its_own(self, path: str) -> bool:
        return "{dir}" in path or ("{seed}" in path and self.versus is None)

    def _check_placeholders(self) -> None:
        for word in (*self.job.words, *(self.versus or ()), self.metric_file or ""):
            for near in _NEAR_PLACEHOLDER.findall(word):
                # `${seed}` is Hydra's, and a brace more may close a dict.
                if not near.startswith("$") and not re.fullmatch(r"\{(seed|dir)\}+", near):
                    raise InputError(f"Write {near} as {{{near.strip('{} ').lower()}}}, or it will not be replaced.")
        if self.override_seeds and any(map(_passes_seed, self.job.words)):
            raise InputError("--override-seeds is for a script that takes no seed. Leave it out, or else {seed}.")


def _passes_seed(word: str) -> bool:
    """In `runs/{seed}` or `model-{seed}.pt` it names an output, and the seed must still be set from outside."""
    return bool(re.search(r"(?:^|[=:,\s\[\"']|^-\w)\d*\{seed\}\d*(?:$|[,\s\]}\"'])", word))


def choose_seeds(count: int | None, listed: str | None) -> tuple[int, ...]:
    """From `-n` or from `--seeds`, such as `1,2,3` or `41-45`."""
    if listed is None:
        count = DEFAULT_COUNT if count is None else count
        _check_count(count)
        return tuple(range(count))
    ranges = [_seed_range(part) for part in re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", listed))]
    _check_count(sum(map(len, ranges)))
    seeds = tuple(seed for part in ranges for seed in part)
    if count not in (None, len(seeds)):
        raise InputError(f"-n asks for {count} seeds and --seeds lists {len(seeds)}. Give one or the other.")
    if repeated := [seed for seed, times in Counter(seeds).items() if times > 1]:
        raise InputError(f"--seeds lists {repeated[0]} twice. `windtunnel repro` is for running one seed twice.")
    return seeds


def _seed_range(part: str) -> range:
    match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", part)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= _MAX_SEED:
        raise InputError(f"--seeds takes whole numbers from 0 to {_MAX_SEED}, like 1,2,3 or 41-45, not {part!r}.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _check_count(count: int) -> None:
    if not 2 <= count <= MAX_SEEDS:
        raise InputError(f"A study takes from 2 to {MAX_SEEDS:,} seeds, not {count:,}. A spread needs at least two.")


def choose_metric(name: str | None, pattern: str | None, pick: Pick) -> Metric:
    """With a pattern, the name is only what the report calls the value."""
    if name and pattern is None and re.search(r"\(.*(\\[dSw]|[\].][+*]).*\)", name):
        name, pattern = None, name  # No name looks like this.
    if name is None and pattern is None:
        return Metric("loss", pick, is_default=True)
    name = ("value" if name is None else name).strip().rstrip("=: ")
    if not re.search(r"[^\W_]", name):
        raise InputError("--metric needs a name, such as loss or val_acc.")
    return Metric(name, pick, None if pattern is None else _compile_pattern(pattern))


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--pattern is not a regular expression: {error}.") from None
    if pattern.groups != 1 and "value" not in pattern.groupindex:
        raise InputError(r"--pattern needs one group, around the number, as in 'score (\S+)', or one named `value`.")
    return pattern


_PLACEHOLDER = re.compile(r"(?<!\$)\{(seed|dir)\}")  # `${seed}` is Hydra's.
LINGER_SECONDS = 30.0  # What a script leaves running may be uploading its logs.


@dataclass(frozen=True)
class PlannedRun:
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


def plan_runs(request: StudyRequest, study: Path) -> list[PlannedRun]:
    """Seed by seed, so that a study cut short has whole pairs."""
    settings = [(), request.versus] if request.versus else [()]
    return [
        PlannedRun(seed, added, RunFolder(study / _setting_name(added) / f"seed-{seed}"))
        for seed in request.seeds
        for added in settings
    ]


def _setting_name(added: tuple[str, ...]) -> str:
    if not added:
        return "baseline"
    readable = "-".join(re.findall(r"[A-Za-z0-9.]+", " ".join(added)))[:40]
    return f"versus-{readable}-{hashlib.sha256(json.dumps(added).encode()).hexdigest()[:8]}"


def make_order(run: PlannedRun, request: StudyRequest, python: Interpreter, gpu: str | None = None) -> Order:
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


def metric_path(run: PlannedRun, request: StudyRequest) -> str | None:
    return request.metric_file and os.path.abspath(os.path.expanduser(run.fill(request.metric_file)))
