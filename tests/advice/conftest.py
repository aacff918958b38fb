"""The real command and the real child task, in a fork of this process, which saves importing torch each time."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401  Optimizers import it. Here it is paid for once.

from windtunnel.child import rehearse as task
from windtunnel.child.script import run_script
from windtunnel.core.results.guard import GuardReport
from windtunnel.runtime import ChildRun, find_interpreter

for name in ("adapters", "changes.install", "distributed.install", "observations.usage", "gpu.install"):
    importlib.import_module(f"windtunnel.child.{name}")

reports = {}
found_interpreter = cache(lambda: find_interpreter(Path(sys.executable), oldest_torch="2.10"))


def forget_the_tests():
    """A rehearsal reads the user's imported modules for signs of evaluation, and ours would pass for the user's."""
    for name, module in list(sys.modules.items()):
        if str(Path(__file__).parents[1]) in (vars(module).get("__file__") or ""):
            del sys.modules[name]


@contextlib.contextmanager
def run_forked(job, interpreter, name, settings, *, environment, **_):
    with tempfile.TemporaryDirectory() as folder:
        if (pid := os.fork()) == 0:
            try:
                gc.freeze()  # Or each collection would touch, and so copy, all of torch.
                atexit._clear()  # The handlers are pytest's, and would delete our folder.
                os.dup2(2, 1)
                sys.stdout = sys.stderr
                os.environ.update(environment)
                forget_the_tests()
                task.main(settings, Path(folder), lambda: run_script(str(job.script), None, job.arguments))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        status = os.waitpid(pid, 0)[1]
        yield ChildRun("exited", status, None, Path(folder), 0, 0, 0, [], GuardReport())


@pytest.fixture
def run(cli, script, monkeypatch, tmp_path):
    """`windtunnel run OPTIONS` on a script's text."""
    monkeypatch.setattr(importlib.import_module("windtunnel.rehearsal.attempt"), "run_child", run_forked)
    monkeypatch.setattr("windtunnel.api.rehearsing.find_interpreter", lambda *_, **__: found_interpreter())
    monkeypatch.setenv("WINDTUNNEL_DEBUG", "1")
    monkeypatch.chdir(tmp_path)
    return lambda source, *options: cli("run", *options, script(source))


@pytest.fixture
def report(run):
    """As JSON. Many tests share a script, which is rehearsed once."""

    def rehearse(source, gpu="a100-40gb", *options):
        key = source, gpu, options
        if key not in reports:
            outcome = run(source, "--json", "--gpu", gpu, "--steps", 3, *options)
            assert "error" not in outcome.json, outcome.stderr
            reports[key] = outcome.json
        return reports[key]

    return rehearse
