import pytest

reports = {}


@pytest.fixture
def run(cli, warm, script, monkeypatch, tmp_path):
    """`windtunnel run OPTIONS` on a script's text."""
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
