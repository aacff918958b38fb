"""Carries out runs as a Slurm job array, through submitit. Results come back through the run's folder."""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec

from windtunnel.core.errors import InputError, NoVerdictError
from windtunnel.diagnose.seeds.records import Order
from windtunnel.diagnose.seeds.request import PlannedRun
from windtunnel.diagnose.seeds.worker import carry_out
from windtunnel.runtime.signals import uninterrupted

POLL_SECONDS = 1.0
QUEUE_EVERY_SECONDS = 30.0
# An ending written on a node may take this long to show here: it is how long NFS remembers a folder by default.
FILE_DELAY_SECONDS = 60.0
_QUEUE_TIMEOUT_SECONDS = 120
_MAX_QUEUE_FAILURES = 20
_SHORT_OPTIONS = {
    "A": "account",
    "C": "constraint",
    "c": "cpus-per-task",
    "G": "gpus",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_OURS = ("array", "job-name", "output", "error", "chdir", "wrap", "wait", "requeue", "nodes", "ntasks", "clusters")
_HIDE_THE_JOB_ID = ("parsable", "quiet", "test-only")
# sbatch lets a variable overrule the job's file, so those for our own options stay hidden.
_USERS_SETTING = re.compile(r"SLURM_(CONF|JWT)|SBATCH_(?!(ARRAY_INX|JOB_NAME|OUTPUT|ERROR|WAIT|REQUEUE|CLUSTERS)$)")


def choose_sbatch_options(words: Sequence[str], *, uses_slurm: bool) -> dict[str, str | bool] | None:
    """From `--partition=gpu`, `--partition gpu`, `-p gpu` or `partition=gpu`. None is this machine."""
    if not uses_slurm:
        if words:
            raise InputError("--sbatch needs --slurm.")
        return None
    options: dict[str, str | bool] = {}
    awaiting = None
    for word in words:
        if awaiting and not word.startswith("-") and not re.match(r"[a-z_-]+=", word):
            options[awaiting], awaiting = word, None
            continue
        name, value = _split_option(word)
        if name in _OURS:
            raise InputError(f"--sbatch cannot set --{name}: each run is one task of an array that `seeds` lays out.")
        if name in _HIDE_THE_JOB_ID:
            raise InputError(f"--sbatch cannot set --{name}: `seeds` needs sbatch's usual answer.")
        options[name], awaiting = value or True, None if value else name
    return options


def _split_option(word: str) -> tuple[str, str]:
    if word[:1] == "-" and word[1:2] in _SHORT_OPTIONS:
        return _SHORT_OPTIONS[word[1]], word[2:].removeprefix("=")
    match = re.fullmatch(r"--([a-z][a-z_-]*)(?:=(.*))?|([a-z][a-z_-]*)=(.*)", word)
    if not match:
        raise InputError(f'--sbatch takes long options, as in "--partition=gpu --gpus=1 --time=2:00:00", not {word!r}.')
    return (match[1] or match[3]).replace("_", "-"), match[2] or match[4] or ""


def asks_for_gpu(options: dict[str, str | bool]) -> bool:
    return any(name.startswith(("gpus", "gres")) for name in options)


def check_slurm() -> None:
    if find_spec("submitit") is None:
        raise InputError("--slurm needs submitit. Install it beside Windtunnel: `pip install submitit`.")
    for program in ("sbatch", "squeue", "srun"):
        if shutil.which(program) is None:
            raise InputError(
                f"--slurm needs {program}, which is not on the PATH. Run this on the cluster's login node."
            )


def submit(
    runs: Sequence[PlannedRun],
    order_for: Callable[[PlannedRun], Order],
    study: Path,
    options: dict[str, str | bool],
    jobs: int | None,
) -> None:
    import submitit

    if "%" in str(study):
        raise InputError(f"Slurm would read the % in {study} as a placeholder. Give --study a path without one.")
    name = f"windtunnel-{uuid.uuid4().hex[:12]}"
    executor = submitit.SlurmExecutor(study / "slurm" / name)
    executor.update_parameters(
        job_name=name,
        wckey=None,  # A cluster that enforces these keys refuses submitit's own.
        # submitit starts with `python -m`, where the user's `signal.py` or `select.py` would hide Python's.
        setup=[f"cd {shlex.quote(str(study))}"],
        time=None,  # The partition's limit, in place of submitit's five minutes.
        signal_delay_s=0,  # No warning signal, which would end a script that does not expect one.
        array_parallelism=jobs or len(runs),
        stderr_to_stdout=True,
        use_srun=False,
        # A job that Slurm restarted would find its own half-written folder. The next command moves that aside.
        additional_parameters={"no-requeue": True, **options},
    )
    # `clean_env` hides a job that we may be running in, but also where the cluster is and the user's defaults.
    settings = {key: value for key, value in os.environ.items() if _USERS_SETTING.match(key)}
    # submitit prints what sbatch complains of, and then raises it too.
    with uninterrupted(), submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()):
        os.environ.update(settings)
        for index, run in enumerate(runs):
            run.folder.begin(msgspec.structs.replace(order_for(run), slurm_name=name, slurm_index=index))
        try:
            executor.map_array(carry_out, [str(run.folder.path) for run in runs])
        except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
            raise InputError(f"Slurm refused the job: {' '.join(str(error).split())}. Check --sbatch.") from None


def still_queued(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Those that the cluster is running or has yet to."""
    orders = [(run, order) for run in runs if (order := run.folder.order()) and order.slurm_name]
    tasks = _queued_tasks({str(order.slurm_name) for _, order in orders}) if orders else set()
    return [run for run, order in orders if (order.slurm_name, order.slurm_index) in tasks]


def _queued_tasks(names: set[str]) -> set[tuple[str, int]]:
    # Not submitit's own watcher: it asks sacct, which knows nothing on a cluster that keeps no accounts.
    command = ["squeue", "--noheader", "--array", "--all", "--format=%j %K"]
    command += [f"--user={os.getuid()}", f"--name={','.join(sorted(names))}"]
    # A default such as SQUEUE_STATES=RUNNING would hide jobs, and we would send them again.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    try:
        listing = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True, timeout=_QUEUE_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError) as error:
        said = " ".join(str(getattr(error, "stderr", None) or error).split())
        raise NoVerdictError(
            f"Runs of this study went to Slurm, and squeue cannot say whether they are still there: {said}. "
            "Run the same command again where it can."
        ) from None
    rows = re.findall(r"^(\S+) (\S+)$", listing.stdout, re.M)
    return {(name, int(index) if index.isdigit() else 0) for name, index in rows}  # A lone job has no index.


def await_runs(runs: Sequence[PlannedRun]) -> Iterator[PlannedRun]:
    """Yield each run when it has ended, or its job has gone without an ending."""
    last_seen = dict.fromkeys(runs, time.monotonic())
    asked, failures = time.monotonic(), 0
    while last_seen:
        gone = []
        if time.monotonic() - asked >= QUEUE_EVERY_SECONDS:
            asked = time.monotonic()
            try:
                last_seen.update(dict.fromkeys(still_queued(list(last_seen)), asked))
                gone, failures = [run for run, seen in last_seen.items() if asked - seen > FILE_DELAY_SECONDS], 0
            except NoVerdictError:  # A busy controller often fails to answer.
                if (failures := failures + 1) >= _MAX_QUEUE_FAILURES:
                    raise
        for run in [run for run in last_seen if run in gone or run.folder.ending()]:
            del last_seen[run]
            yield run
        time.sleep(POLL_SECONDS if last_seen else 0)
