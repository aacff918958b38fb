"""Through the real submitit, with shell scripts in place of Slurm's commands."""

import os
from pathlib import Path

import pytest

from windtunnel.diagnose.seeds import slurm

pytest.importorskip("submitit")

# It only queues the job. Tasks run when squeue is asked and the file `open` exists, so that a test can hold them back.
SBATCH = """
    #!/bin/sh
    if grep -q partition=nowhere "$1"; then echo "sbatch: error: invalid partition" >&2; exit 1; fi
    cp "$1" job.sh
    echo "$SLURM_CONF$SBATCH_JOB_NAME" >> submissions
    last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' job.sh)
    if [ -n "$last" ]; then seq 0 "$last"; else echo N/A; fi > queue
    echo "Submitted batch job 7"
"""
SQUEUE = """
    #!/bin/sh
    if [ -e down ]; then echo "Unable to contact slurm controller" >&2; exit 1; fi
    [ -z "$SQUEUE_STATES" ] || exit 0
    sed "s/^/$(sed -n 's/^#SBATCH --job-name=//p' job.sh) /" queue
    [ -e open ] || exit 0
    for task in $(cat queue); do
        if [ "$task" != N/A ]; then export SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID="$task"; fi
        if [ "$task" != "$(cat open)" ]; then SLURM_JOB_ID=7 sh job.sh >&2; fi
    done
    : > queue
"""


@pytest.fixture(autouse=True)
def cluster(project, script, monkeypatch):
    Path("bin").mkdir()
    for name, source in (("sbatch", SBATCH), ("squeue", SQUEUE), ("srun", "#!/bin/sh")):
        script(source, f"bin/{name}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", "site.conf")
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    script("raise SystemExit('this hides a module that submitit needs')", "cloudpickle.py")
    for name in ("POLL_SECONDS", "QUEUE_EVERY_SECONDS", "FILE_DELAY_SECONDS"):
        monkeypatch.setattr(slurm, name, 0)
    script("import sys; open('starts', 'a').write(sys.argv[1]); print('loss', sys.argv[1])")


def test_runs_go_as_one_array_and_a_lost_task_is_shown_and_sent_again(study):
    Path("open").write_text("1")
    words = ["--slurm", "--jobs", 1, "--sbatch", "-p gpu --gpus 1 mem=8G", "train.py", "{seed}"]
    assert study(*words).statuses == ["ok", "unfinished"]
    options = {line.removeprefix("#SBATCH ") for line in Path("job.sh").read_text().splitlines()}
    assert {"--array=0-1%1", "--partition=gpu", "--gpus=1", "--mem=8G"} <= options
    assert not any(option.startswith(("--time", "--wckey")) for option in options)
    assert (study(*words).values, Path("starts").read_text()) == ([0, 1], "01")
    assert Path("submissions").read_text().split() == ["site.conf"] * 2


def test_jobs_outlive_the_command_and_are_not_sent_twice(study):
    Path("down").touch()
    for _ in range(2):
        outcome = study("--slurm", "train.py", "{seed}")
        assert (outcome.status, "Unable to contact" in outcome.json["error"]["message"]) == (3, True)
    Path("down").rename("open")
    assert (study("train.py", "{seed}").values, Path("starts").read_text()) == ([0, 1], "01")
    assert len(Path("submissions").read_text().split()) == 1


def test_a_refusal_is_passed_on_and_leaves_the_study_usable(study):
    refused = study("--slurm", "--sbatch", "--partition=nowhere", "train.py", "{seed}")
    assert (refused.status, refused.stderr.count("invalid partition")) == (2, 1)
    outcome = study("train.py", "{seed}")
    assert (outcome.values, outcome.findings) == ([0, 1], {})


def test_without_slurm_the_missing_command_is_named(study, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in study("--slurm", "train.py").json["error"]["message"]
