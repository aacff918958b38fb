"""Shell scripts, shared memory, signals, shutdown lines and GPUs, against stand-ins that the tests make."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

from windtunnel.runtime.sandbox import SandboxPolicy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel's part needs Linux")
SHELL = "import os, sys; os.execvp('bash', ['bash', '-euo', 'pipefail', '-c', sys.argv[1]])"
SCRIPTS = {
    "logs": """
        mkdir -p runs/first && cp data/a.txt runs/first/
        echo one > runs/first/log; echo two | tee -a runs/first/log old.txt
        cat runs/first/* old.txt; ls . runs/first
    """,
    "folders": """
        mkdir -p new/deep; cd new/deep; basename "$(pwd -P)"; test "$(/bin/pwd)" = "$OLDPWD/new/deep"
        cat ../../old.txt; echo x > ../../data/b.txt; cd ../..; echo data/*; find . -name '*.txt' | sort
    """,
    "removals": """
        cp -a data copy; rm -rf data; test ! -e data; mv old.txt copy/moved; ln -s copy link; mv copy/a.txt link/c.txt
        mkdir data; ls -A data link/; ! mkdir data; ! rmdir copy; cat link/moved; ls
    """,
    "edits": """
        sed -i s/old/new/ old.txt; chmod 600 old.txt; touch -d 2020-01-01 data/a.txt; stat -c '%a %s' old.txt
        date -r data/a.txt +%Y; tar czf all.tgz data old.txt; mkdir out; tar xzf all.tgz -C out; cat out/old.txt
        cat <(echo pipe) <<< here; echo shown >> /dev/stdout
    """,
    "programs": """
        mkdir bin; printf '#!/bin/sh\\necho ran\\n' > bin/go; chmod +x bin/go; bin/go
        echo 'value = 1' > bin/helper.py; echo 'import helper; open("out", "w").write(str(helper.value))' > bin/job.py
        python -B bin/job.py; cat out; cd bin; python -B job.py; cat out
        sleep 100 & kill $!; wait $! || echo $?
    """,
}


def fill(folder):
    (folder / "data").mkdir(parents=True)
    (folder / "data/a.txt").write_text("a\n")
    (folder / "old.txt").write_text("old\n")
    (folder / "train.py").touch()


@pytest.mark.parametrize("skip", ["", "overlay", "overlay,landlock"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_shell_script_runs_as_it_would_alone_and_changes_nothing(
    launch, project, snapshot, tmp_path_factory, monkeypatch, name, skip
):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", skip)
    fill(project), fill(alone := tmp_path_factory.mktemp("alone"))
    before, text = snapshot(project), dedent(SCRIPTS[name])
    real = subprocess.run([sys.executable, "-c", SHELL, text], cwd=alone, capture_output=True, text=True, check=True)
    child, printed = launch(SHELL, text)
    assert printed.out == real.stdout
    assert snapshot(project) == before
    assert child.guard.diverted
    assert not child.left_processes


@pytest.mark.parametrize("skip", ["", "overlay", "overlay,landlock"])
def test_a_checkpoint_in_shared_memory_is_not_overwritten(launch, monkeypatch, skip):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", skip)
    source = """
        import multiprocessing.shared_memory, os, subprocess, sys
        assert open(sys.argv[1]).read() == "real"
        open(sys.argv[1], "w").write("made up")
        subprocess.run(["cp", sys.argv[1], sys.argv[1] + ".copy"], check=True)
        assert open(sys.argv[1] + ".copy").read() == "made up"
        shared = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
        if not os.fork():
            attached = multiprocessing.shared_memory.SharedMemory(shared.name)
            attached.buf[0] = 7
            os._exit(0)
        with multiprocessing.Lock():
            os.wait()
        assert shared.buf[0] == 7
        shared.unlink()
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (file := Path(folder, "last.pt")).write_text("real")
        child, _ = launch(source, str(file))
        assert (os.listdir(folder), file.read_text()) == (["last.pt"], "real")
        assert child.guard.diverted == [str(file), f"{file}.copy"]
        launch(source, str(file), sandbox=SandboxPolicy(allow_write=(Path(folder),)))
        assert file.read_text() == "made up"


def test_a_shell_script_does_not_outlive_its_tracer(launch, project, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", "overlay,landlock")
    text = "kill -9 $(awk '/TracerPid/ { print $2 }' /proc/$$/status | grep -vx 0); sleep 1; echo real > out"
    child, _ = launch(SHELL, text, expect=None)
    assert (child.signal_name, (project / "out").exists()) == ("SIGKILL", False)


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    ("skip", "call"),
    [
        *((skip, call) for skip in ("", "seccomp") for call in ("os.kill(pid, 15)", "os.killpg(pid, 15)")),
        ("", "signal.pidfd_send_signal(os.pidfd_open(pid), 15)"),
        ("overlay", "subprocess.run(['bash', '-c', f'kill {pid}'], check=True)"),
    ],
)
def test_a_signal_reaches_only_the_jobs_own_processes(launch, monkeypatch, bystander, skip, call):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", skip)
    source = f"""
        import os, signal, subprocess, sys
        own = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], start_new_session=True)
        for pid in ({bystander.pid}, own.pid):
            os.kill(pid, 0)
            {call}
        assert own.wait() == -15
    """
    child, _ = launch(source)
    assert bystander.poll() is None
    assert [(each.kind, each.action) for each in child.guard.held_back] == [("signal", "SIGTERM")]


def test_a_shutdown_line_only_seems_to_succeed(launch, project, script):
    (project / "bin").mkdir()
    for name in ("shutdown", "poweroff", "sudo"):
        script("#!/bin/sh\necho reached the stand-in", f"bin/{name}").chmod(0o755)
    text = f"shutdown -h now; sudo -n -u root poweroff; sudo {project}/bin/shutdown; sudo -E echo on"
    child, printed = launch(SHELL, text, environment={"PATH": f"{project}/bin:{os.environ['PATH']}"})
    assert printed.out == "on\n"
    assert [(each.action, each.count) for each in child.guard.held_back] == [("shutdown", 2), ("poweroff", 1)]


def test_a_further_job_is_listed_and_not_queued(launch, project, script):
    (project / "bin").mkdir()
    script("#!/bin/sh\necho reached the stand-in", "bin/sbatch").chmod(0o755)
    text = 'touch "$TMPDIR/../gpu-in-use"; sbatch next.sbatch'
    child, printed = launch(SHELL, text, environment={"PATH": f"{project}/bin:{os.environ['PATH']}"})
    assert printed.out.startswith("Submitted batch job")
    assert [(each.kind, each.action) for each in child.guard.held_back] == [("job", "sbatch next.sbatch")]


def test_a_program_that_nothing_can_contain_is_not_started_unless_it_is_allowed(launch, script, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", "seccomp")
    script("#!/bin/sh\necho started", "notify").chmod(0o755)
    source = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "print('python')"], check=True)
        os.system("./notify")
        subprocess.run("./notify")
    """
    child, printed = launch(source, expect=1)
    assert (printed.out, "--allow-program notify" in printed.err) == ("python\n", True)
    assert [(each.kind, each.action, each.count) for each in child.guard.held_back] == [("program", "notify", 2)]
    assert launch(source, sandbox=SandboxPolicy(allow_program=("notify",)))[1].out == "python\nstarted\nstarted\n"


def test_a_shell_script_that_nothing_can_contain_is_refused(cli, script, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", "seccomp")
    outcome = cli("run", "--gpu", "t4", "bash", script("echo started", "run.sh"))
    assert (outcome.status, "started\n" in outcome.stdout, "--allow-program bash" in outcome.stderr) == (2, False, True)


def test_a_python_in_which_the_sandbox_cannot_be_set_up_runs_nothing(launch):
    source = """
        import os, subprocess, sys
        os.remove(os.path.join(os.path.dirname(os.environ["TMPDIR"]), "confinement.json"))
        sys.exit(subprocess.run([sys.executable, "-c", "print('ran')"]).returncode)
    """
    _, printed = launch(source, expect=1)
    assert (printed.out, "could not put the sandbox in force" in printed.err) == ("", True)


def test_landlock_closes_gpus_and_no_other_device(tmp_path):
    for name in ("nvidia0", "nvidiactl", "kfd", "null"):
        (tmp_path / name).touch()
    source = """
        import contextlib, os, sys
        from windtunnel.child.sandbox import landlock
        landlock.DEVICES = sys.argv[1]
        if not landlock.confine([], hides_gpus=True):
            sys.exit(77)
        for name in os.listdir(sys.argv[1]):
            with contextlib.suppress(PermissionError):
                os.open(os.path.join(sys.argv[1], name), os.O_RDWR), print(name)
    """
    done = subprocess.run([sys.executable, "-c", dedent(source), tmp_path], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel has no Landlock")
    assert done.stdout == "null\n", done.stderr
