import fcntl
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from windtunnel.diagnose.seeds import store

COMMAND = [sys.executable, "-m", "windtunnel", "seeds", "--python", sys.executable]
HANGS_ON_SEED_1 = """
    import os, pathlib, signal, subprocess, sys, time
    seed, folder = sys.argv[1:]
    assert not os.listdir(folder)
    pathlib.Path(folder, "checkpoint").touch()
    open("starts", "a").write(seed)
    print("loss", 100 + int(seed))
    if seed == "1" and not os.path.exists("hung"):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        worker = subprocess.Popen(["sleep", "60"], start_new_session=True)
        pathlib.Path("pids").write_text(f"{os.getppid()} {os.getpid()} {worker.pid}")
        os.rename("pids", "hung")
        time.sleep(60)
    print("loss", seed)
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_study_resumes_with_no_run_lost_or_repeated(study, script, number, status):
    script(HANGS_ON_SEED_1)
    words = ["-n", "3", "train.py", "{seed}", "{dir}"]
    with subprocess.Popen(
        [*COMMAND, *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell has it ignored.
    ) as command:
        wait_until(Path("hung").exists)
        command.send_signal(number)
    assert command.returncode == status
    outcome = study(*words)
    assert all(is_gone(int(pid)) for pid in Path("hung").read_text().split())
    assert (outcome.values, Path("starts").read_text()) == ([0, 1, 2], "0112")
    assert [run["attempts"] for run in outcome.json["runs"]] == [1, 2, 1]
    assert Path(outcome.json["study"], "baseline/seed-1.attempt-1/files/checkpoint").exists()


def test_a_run_that_ends_as_the_command_is_killed_is_kept(study, script):
    script("""
        import os, signal, sys
        open("starts", "a").write(sys.argv[1])
        print("loss", sys.argv[1])
        if sys.argv[1] == "0":
            os.kill(int(open("command").read()), signal.SIGSTOP)
    """)
    words = ["-n", "2", "train.py", "{seed}"]
    with subprocess.Popen(["sh", "-c", 'echo $$ > command; exec "$@"', "sh", *COMMAND, *words]) as command:
        try:
            wait_until(lambda: list(Path().glob("windtunnel-seeds/*/baseline/seed-0/records/ending.json")))
        finally:
            command.kill()
    assert (study(*words).values, Path("starts").read_text()) == ([0, 1], "01")


def test_a_failed_run_is_repeated_only_when_asked_and_a_killed_one_always(study, script):
    script("""
        import os, sys
        if not os.path.exists("mended"):
            sys.exit(1) if sys.argv[1] == "0" else os.kill(os.getpid(), 9)
        print("loss", sys.argv[1])
    """)
    assert study("train.py", "{seed}").values == [None, None]
    Path("mended").touch()
    assert study("train.py", "{seed}").values == [None, 1]
    assert study("--retry-failed", "train.py", "{seed}").values == [0, 1]


def test_results_of_older_code_or_settings_are_not_passed_off_as_new(study, script):
    script("import json, model, sys; print('loss', model.WIDTH * json.load(open('config.json')) + int(sys.argv[1]))")
    script("WIDTH = 1", "model.py")
    script("1", "config.json")
    first = study("train.py", "{seed}")
    for file, edit, values in (("model.py", "WIDTH = 20", [20, 21]), ("config.json", "10", [200, 201])):
        script(edit, file)
        later = study("train.py", "{seed}")
        assert later.values == values
        assert f"{file} has changed" in later.findings["new-study"]["message"]
    kept = study("--study", first.json["study"], "-n", 3, "train.py", "{seed}")
    assert kept.values == [1, 2, 202]
    assert {"code-changed", "code-differs"} <= set(kept.findings)


def test_a_file_that_the_runs_keep_up_themselves_is_no_change_of_settings(study, script):
    script("open('log.json', 'a').write('{}'); print('loss', len(open('log.json').read()))")
    first, second = study("train.py"), study("train.py")
    assert (second.values, second.findings) == (first.values, {})


def test_mending_a_syntax_error_starts_a_new_study(study, script):
    script("print('loss' 1)")
    assert "SyntaxError" in study("train.py").findings["run-failed"]["message"]
    script("print('loss', 1)")
    assert study("train.py").values == [1, 1]


def test_a_changed_variable_is_warned_of_and_fresh_starts_anew(study, script, monkeypatch):
    script("import os, sys; print('loss', int(os.environ.get('DEPTH', 0)) + int(sys.argv[1]))")
    study("train.py", "{seed}")
    assert study("train.py", "{seed}").findings == {}
    monkeypatch.setenv("DEPTH", "5")
    assert "DEPTH" in study("train.py", "{seed}").findings["environment-changed"]["message"]
    assert study("--fresh", "train.py", "{seed}").values == [5, 6]


def test_a_study_is_kept_from_other_commands_and_newer_formats(study, script, monkeypatch):
    script("print('loss', 1)")

    def refusal(*words):
        outcome = study("--study", "mine", *words)
        assert outcome.status == 2
        return outcome.json["error"]["message"]

    study("--study", "mine", "train.py")
    assert "is a study of `train.py`" in refusal("train.py", "--lr", "1")
    assert "ever overwritten" in refusal("--fresh", "train.py")
    monkeypatch.setattr(store, "LOCK_WAIT_SECONDS", 0)
    with open("mine/.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another `windtunnel seeds`" in refusal("train.py")
    Path("mine/baseline/seed-1/records/ending.json").write_text("{")
    assert "is damaged" in refusal("train.py")
    Path("mine/study.json").write_text(json.dumps({"format": 2}))
    assert "newer Windtunnel" in refusal("train.py")


def test_a_study_saved_in_format_1_is_read_and_added_to(study):
    """`released` was written by the first release. Never write it again: later releases must open it as it is."""
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)
    report = study("--study", "study-1", "-n", 3, "--versus=--fast", "train.py", "{seed}").json
    for runs in (report["runs"], report["versus"]["runs"]):
        assert [(run["value"], run["reused"]) for run in runs] == [(0, True), (1, True), (2, False)]


@pytest.mark.parametrize(
    ("content", "words"), [("", "damaged"), ('{"format": 1, "scr', "damaged"), ('{"format": 9}', "newer")]
)
def test_a_study_that_cannot_be_read_is_named_before_its_runs_are_made_again(study, script, content, words):
    script("import sys; print('loss', sys.argv[1])")
    Path("windtunnel-seeds/train-1").mkdir(parents=True)
    Path("windtunnel-seeds/train-1/study.json").write_text(content)
    outcome = study("train.py", "{seed}")
    assert outcome.stderr.index(words) < outcome.stderr.index("seed 0: started")
    assert Path("windtunnel-seeds/train-1/study.json").read_text() == content


def test_results_of_older_data_are_warned_of(study, script):
    script("import sys; print('loss', len(open('rows.txt').read()) + int(sys.argv[1]))")
    script("one", "rows.txt")
    assert study("train.py", "{seed}").findings == {}
    script("one two", "rows.txt")
    assert "rows.txt changed" in study("train.py", "{seed}").findings["data-changed"]["message"]


def test_a_run_that_hangs_is_stopped_at_the_time_limit_and_not_read(study, script):
    script("""
        import os, signal, sys, time
        print("loss", sys.argv[1])
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        time.sleep(0 if os.path.exists("mended") else 600)
    """)
    outcome = study("--time-limit", "0.3s", "train.py", "{seed}")
    assert (outcome.status, outcome.statuses) == (3, ["failed", "failed"])
    assert "--time-limit of 300 ms" in outcome.findings["run-failed"]["message"]
    Path("mended").touch()
    assert study("train.py", "{seed}").statuses == ["failed", "failed"]
    assert study("--retry-failed", "train.py", "{seed}").values == [0, 1]


def test_a_fork_that_outlives_the_script_is_waited_for(study, script):
    script("""
        import os, sys, time
        print("loss", 100)
        if os.fork() == 0:
            os.setsid()
            time.sleep(0.2)
            print("loss", sys.argv[1])
        os._exit(0)
    """)
    assert study("train.py", "{seed}").values == [0, 1]


def test_what_a_run_leaves_running_is_stopped_however_it_ended(study, script, monkeypatch):
    monkeypatch.setattr("windtunnel.diagnose.seeds.request.LINGER_SECONDS", 0)
    script("""
        import subprocess, sys
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=open("pids", "a"))
        print("loss", 1)
        sys.exit(int(sys.argv[1]))
    """)
    outcome = study("train.py", "{seed}")
    assert [is_gone(int(pid)) for pid in Path("pids").read_text().split()] == [True, True]
    assert outcome.findings["left-running"]["message"].startswith("Seed 0: the script ended while sleep went on")
