import sys
from pathlib import Path

import pytest

from windtunnel.runtime import Interpreter, Limits, make_job, run_child

PYTHON = Interpreter(Path(sys.executable), "", None)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def launch(project, script, capfd):
    """Runs source text as train.py, and returns the run and what it printed. It must end with `expect`."""

    def run(source, *arguments, module=None, expect=0, limits=Limits(60), python=PYTHON, **options):  # noqa: B008
        job = make_job(arguments if module else [script(source).name, *arguments], module)
        capfd.readouterr()
        with run_child(job, python, None, {}, **{"limits": limits, "output": "stdout", **options}) as child:
            printed = capfd.readouterr()
            assert expect is None or child.returncode == expect, printed.err
        return child, printed

    return run


@pytest.fixture(params=["", "landlock", "overlay", "overlay,landlock"], ids=lambda skip: f"without[{skip}]")
def every_guard(request, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", request.param)
    return request.param


@pytest.fixture(params=["", "overlay,ptrace,landlock,seccomp"], ids=["kernel", "python-only"])
def both_guards(request, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_GUARD_SKIP", request.param)
    return request.param


@pytest.fixture
def snapshot():
    """All that a folder holds, apart from the script."""

    def take(folder):
        return {
            str(path.relative_to(folder)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
            for path in folder.rglob("*")
            if path.name != "train.py"
        }

    return take
