"""What `run` makes of scripts that do not simply start, train and end."""

import sys

import pytest


@pytest.fixture
def run(cli, script, project):
    return lambda source, *options: cli("run", "--json", "--python", sys.executable, *options, script(source).name)


DAEMON = "import os, time\nif os.fork(): {}\ntime.sleep(100)"
FAILURES = {
    "daemon": (DAEMON.format("exit()"), "left other processes running", None),
    "abrupt daemon": (DAEMON.format("os._exit(0)"), "left other processes running", None),
    "exec": ("import os\nos.execlp('echo', 'echo', 'a b')", "put nothing on the GPU", None),
    "killed": ("import os\nos.kill(os.getpid(), 9)", "ran out of memory", None),
    "terminated": ("import os\nos.kill(os.getpid(), 15)", "SIGTERM before its first step ended. Windtunnel did", None),
    "thread": ("import threading\nthreading.Thread(target=lambda: 1 / 0).start()", "ZeroDivisionError", 2),
    "caught, then exit": ("try: 1 / 0\nexcept BaseException: exit(1)", "ZeroDivisionError", 1),
    "caught and logged": ("import logging\ntry: 1 / 0\nexcept BaseException: logging.exception('')", "ZeroDivision", 2),
    "closed streams": ("import os, sys\nsys.stderr.close(), os.closerange(0, 256)\n1 / 0", "ZeroDivisionError", 3),
    "a fork's status": (
        "import os\nif not os.fork(): exit(5)\nraise OSError(os.waitstatus_to_exitcode(os.wait()[1]))",
        "OSError: 5",
        3,
    ),
}


@pytest.mark.parametrize("case", FAILURES)
def test_each_gets_its_own_cause(run, case):
    source, words, line = FAILURES[case]
    outcome = run(source)
    assert outcome.status == 3 and words in outcome.json["error"]["message"]
    assert outcome.json["error"]["line"] == line


def test_a_script_that_closes_its_descriptors_moves_away_and_leaves_abruptly_is_judged(run, script):
    training = """
        import os, torch
        os.closerange(3, 256), os.mkdir("out"), os.chdir("out")
        log = open("log", "w")
        weight = torch.ones(1 << 20, device="cuda", requires_grad=True)
        weight.sum().backward(), weight.sum().backward()
        os._exit(os.path.getsize("log"))
    """
    script(training, "inner.py")
    report = run("import runpy; runpy.run_path('inner.py', run_name='__main__')").json
    assert (report["memory"]["fits"], report["steps_observed"], report["stopped_by"]) == (True, 2, "script-ended")


def test_a_hydra_multirun_is_not_judged_by_its_first_job(run, script, project):
    pytest.importorskip("hydra")
    source = """
        import hydra, sys
        sys.argv += ["--multirun", "+batch=1,4096"]
        hydra.main(version_base=None)(lambda config: None)()
    """
    assert "without --multirun" in run(source).json["error"]["message"]
    assert not (project / "multirun").exists()
