import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

LATE_FAULT = "print(model(x * np.random.rand()).mean())  # here"


def test_what_comes_before_an_abrupt_exit_is_compared(repro, training, marked):
    source = training(after=f"{LATE_FAULT}\nos._exit(0)")
    assert repro(source, "--json").json["cause"]["line"] == marked(source)


def test_training_in_a_bare_fork_is_compared(repro, training, marked):
    source = training("x.sum().item()\nif os.fork(): os.wait(), sys.exit()", each="batch = x * random.random()  # here")
    report = repro(source, "--json").json
    assert (report["cause"]["line"], report["divergence"]["process"]) == (marked(source), "main.1")


def test_training_on_another_thread_is_compared_by_its_losses(repro, marked):
    source = """
        import random, threading, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        print(torch.ones(2).sum().item())
        def train():
            model(torch.ones(2) * random.random()).sum().backward()  # here
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
    """
    report = repro(source, "--json").json
    assert (report["cause"]["kind"], report["cause"]["line"]) == ("unseeded-python", marked(source))
    assert "other-thread" in [finding["code"] for finding in report["findings"]]


def test_a_stop_before_training_is_warned_of(repro, training):
    source = training("with torch.no_grad(): features = [model(row) for row in x]", each="batch = x * random.random()")
    assert "training-not-reached" in repro(source, "--steps", "3").stdout


def test_a_script_that_is_run_by_path_from_another_folder_is_followed(repro, training, marked, script, tmp_path):
    (tmp_path / "проект 1").mkdir()
    inner = script(source := training(each="batch = x * random.random()  # here"), "проект 1/inner.py")
    cause = repro("import os, runpy\nos.chdir('проект 1')\nrunpy.run_path('inner.py')", "--json").json["cause"]
    assert (cause["file"], cause["line"]) == (str(inner), marked(source))


def test_a_prompt_fails_at_once_and_says_how_to_give_input(repro):
    outcome = repro("input('Which data set? ')")
    assert (outcome.status, "train.py:1" in outcome.stderr, "< FILE" in outcome.stderr) == (3, True, True)


def test_a_full_disk_is_no_agreement(repro, training):
    fill = "import posix; [os.dup2(os.open('/dev/full', os.O_WRONLY), int(n)) for n in posix.listdir('/proc/self/fd')"
    outcome = repro(
        training(after=f"{fill} if os.path.realpath('/proc/self/fd/' + n).endswith('main.log')]\n{LATE_FAULT}")
    )
    assert (outcome.status, "No space left on device. Set TMPDIR" in outcome.stderr) == (2, True)


def test_a_hang_is_stopped_at_its_line(cold_repro):
    outcome = cold_repro("import time\ntime.sleep(600)", "--json", "--time-limit", "3s")
    assert (outcome.status, "Raise --time-limit" in outcome.json["error"]["message"]) == (3, True)
    assert outcome.json["error"]["line"] in (2, None)  # None on a machine so busy that Python had not yet started.


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_no_file_and_no_process(script, tmp_path, number):
    scratch, started = tmp_path / "scratch", tmp_path / "real" / "started"
    scratch.mkdir(), started.parent.mkdir()
    path = script(f"import os, time\nos.symlink(str(os.getpid()), {str(started)!r})\ntime.sleep(600)")
    command = [sys.executable, "-m", "windtunnel", "repro", "--python", sys.executable, "--allow-write", "real", path]
    with subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        wait_until(started.is_symlink)
        process.send_signal(number)
    wait_until(lambda: not any(scratch.iterdir()) and not psutil.pid_exists(int(os.readlink(started))))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
