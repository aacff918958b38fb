import sys

import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in a directory of its own, as a user does in their project's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    return tmp_path


@pytest.fixture
def seeds(cli):
    """Runs `windtunnel seeds` on two seeds, unless told otherwise."""

    def run(*words):
        count = () if {"-n", "--seeds"} & set(words) else ("-n", 2)
        return cli("seeds", "--python", sys.executable, *count, *words)

    return run


@pytest.fixture
def study(seeds):
    """The same with `--json`, and with the parts that most tests look at."""

    def run(*words):
        outcome = seeds("--json", *words)
        outcome.values = [run["value"] for run in outcome.json.get("runs", [])]
        outcome.statuses = [run["status"] for run in outcome.json.get("runs", [])]
        outcome.findings = {finding["code"]: finding for finding in outcome.json["findings"]}
        return outcome

    return run
