import subprocess
import sys
import venv

import pytest

from windtunnel.core.errors import InputError
from windtunnel.runtime import Interpreter, find_interpreter

SELF_PORTRAIT = """
    import multiprocessing, sys

    def speak():
        print(__name__, sys.path, flush=True)

    if __name__ == "__main__":
        print(sys.argv, sys.orig_argv[1:], sys.path, __file__, __package__, __spec__ and __spec__.name, flush=True)
        print(sorted(globals()), "torch" in sys.modules, sys.modules["__main__"].speak is speak, flush=True)
        worker = multiprocessing.get_context("spawn").Process(target=speak)
        worker.start(), worker.join()
"""


def test_a_script_sees_what_python_gives_it(launch):
    printed = launch(SELF_PORTRAIT, "--lr", "a b")[1].out
    assert printed == subprocess.check_output([sys.executable, "train.py", "--lr", "a b"], text=True)


def test_a_module_sees_what_python_gives_it(launch, project, script):
    (project / "package").mkdir()
    script(SELF_PORTRAIT, "package/fit.py")
    printed = launch(None, "-x", module="package.fit")[1].out
    assert printed == subprocess.check_output([sys.executable, "-m", "package.fit", "-x"], text=True)


def test_a_traceback_shows_only_the_scripts_frames(launch):
    error = launch("raise ValueError('bad')", expect=1)[1].err
    assert error.count('File "') == 1
    assert error.endswith("ValueError: bad\n")


def test_the_users_sitecustomize_runs_in_every_process(launch, project, script):
    (project / "site").mkdir()
    script("print('customised', flush=True)", "site/sitecustomize.py")
    source = "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])"
    assert launch(source, environment={"PYTHONPATH": "site"})[1].out == "customised\n" * 2


def test_an_environment_without_us_sees_none_of_our_packages(launch, project):
    venv.create(project / "env", symlinks=True)
    source = "from importlib.util import find_spec; print(find_spec('windtunnel'), find_spec('psutil'))"
    python = Interpreter(project / "env/bin/python", "", None)
    assert launch(source, python=python, environment={"PYTHONPATH": ""})[1].out == "None None\n"


@pytest.mark.parametrize(("output", "expected"), [("stderr", ("", "ab")), ("none", ("", "")), ("stdout", ("a", "b"))])
def test_output_goes_where_it_is_asked(launch, output, expected):
    assert tuple(launch("import os; os.write(1, b'a'); os.write(2, b'b')", output=output)[1]) == expected


def test_when_imported_waits_for_the_end_of_the_module_and_leave_ends_from_a_thread(launch, script):
    script("VALUE = 3", "library.py")
    _, printed = launch("""
        import importlib.util, threading, time
        from _windtunnel.child.imports import when_imported
        from _windtunnel.child.ending import leave
        from _windtunnel.core.scratch import Scratch
        when_imported("library", lambda module: print("later", module.VALUE))
        importlib.util.find_spec("library")
        import library
        when_imported("library", lambda module: print("at once", type(module.__loader__).__name__))
        threading.Thread(target=leave, args=[Scratch(".")]).start()
        time.sleep(100)
    """)
    assert printed.out == "later 3\nat once SourceFileLoader\n"


def test_the_interpreter_is_chosen_by_its_torch(project, monkeypatch):
    venv.create(project / "env", symlinks=True)
    monkeypatch.setenv("PATH", str(project / "env/bin"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert str(find_interpreter(None, oldest_torch="2.5").path) == sys.executable
    with pytest.raises(InputError, match=r"has no torch.*pip install 'torch>=2\.5'"):
        find_interpreter(project / "env", oldest_torch="2.5")
    torch = next(project.glob("env/lib/*/site-packages")) / "torch"
    torch.mkdir()
    (torch / "__init__.py").write_text("raise SystemExit('imported')")
    (torch / "version.py").write_text("__all__ = ['__version__']\n__version__ = '2.5.0a0+git1'")
    assert find_interpreter(None, oldest_torch="2.5").torch_version == "2.5.0a0+git1"
    with pytest.raises(InputError, match=r"has torch 2\.5\.0a0"):
        find_interpreter(project / "env", oldest_torch="2.13")
    with pytest.raises(InputError, match="does not run as a Python"):
        find_interpreter(torch / "version.py", oldest_torch="2.5")
