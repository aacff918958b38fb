import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import settings

from windtunnel.cli import main
from windtunnel.runtime import interpreter, supervisor

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs a `windtunnel` command line in this process."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*words):
        capfd.readouterr()
        status = main([str(word) for word in words])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def warm_python():
    source = Path(__file__).with_name("warm_python.py").read_text()
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield server, interpreter.choose_interpreter(Path(sys.executable))


@pytest.fixture
def warm(warm_python, monkeypatch):
    """A Python script is forked from a process that has torch loaded, with no limits. So all share a hash seed."""
    server, python = warm_python

    class WarmSupervisor:
        def __init__(self, launch, scratch):
            self._shown = None if isinstance(launch.output, Path) else scratch / "shown"
            request = [launch.words, launch.environment, os.getcwd(), str(scratch), str(self._shown or launch.output)]
            print(json.dumps(request), file=server.stdin, flush=True)
            self.pid, self._returncode = map(int, server.stdout.readline().split())
            if self._shown:
                os.write(1 if launch.output == "stdout" else 2, self._shown.read_bytes())

        def has_ended(self):
            return True

        def stop(self):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            return supervisor.Exit(self._returncode, 0.0)

        def dismiss(self):
            pass

    monkeypatch.setattr(supervisor, "Supervisor", WarmSupervisor)
    monkeypatch.setattr(interpreter, "choose_interpreter", lambda _: python)


@pytest.fixture
def script(tmp_path):
    """Writes source text to a file and returns its path."""

    def write(source, name="train.py"):
        path = tmp_path / name
        path.write_text(dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture
def reference_data():
    """The folder of third-party measurements and cases, which the repository does not hold."""
    folder = os.environ.get("WINDTUNNEL_REFERENCE_DATA")
    if not folder:
        pytest.skip("WINDTUNNEL_REFERENCE_DATA is not set")
    return Path(folder)


class Diagnosis:
    def __init__(self, outcome):
        self.status, self.stderr, self.report = outcome.status, outcome.stderr, outcome.json
        self.stack = self.report.get("stack")

    def codes(self, *severities):
        return [found["code"] for found in self.report["findings"] if found["severity"] in severities]

    @property
    def errors(self):
        return self.codes("error")

    @property
    def alarms(self):
        return self.codes("error", "warning")

    def finding(self, code):
        return next(found for found in self.report["findings"] if found["code"] == code)

    def offer(self, feature):
        return next(offer for offer in self.report["offers"] if offer["feature"] == feature)


@pytest.fixture
def doctor(cli):
    return lambda *options: Diagnosis(cli("doctor", "--json", *options))
