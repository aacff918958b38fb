"""`--fail-on`, `--ignore` and their defaults in pyproject.toml."""

import pytest

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.policy import Policy, read_policy

FP32 = """
import torch
model = torch.nn.Linear(4096, 4096, device="cuda")
for step in range(3):
    model(torch.zeros(8192, 4096, device="cuda")).mean().backward()
"""
TABLE = '[tool.windtunnel]\ngpu = "l4"\nfail-on = "warning"\nignore = ["tf32-off"]\n'


@pytest.fixture
def policy(tmp_path, monkeypatch):
    def read(content, *options):
        (tmp_path / "pyproject.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.chdir("/")
        return read_policy(tmp_path / "scripts" / "train.py", *options)

    return read


def test_the_files_defaults_fail_a_run_until_the_options_excuse_it(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text(TABLE)
    failed = run(FP32, "--json")
    assert "error" not in failed.json, failed.stderr
    assert (failed.status, failed.json["gpu"], failed.json["memory"]["fits"]) == (1, "l4", True)
    assert (failed.json["failed_on"], failed.json["ignored"]) == (["no-mixed-precision"], ["tf32-off"])
    assert "tf32-off" not in [each["code"] for each in failed.json["findings"]]

    excused = run(FP32, "--gpu", "a100", "--ignore", "no-mixed-precision")
    assert excused.status == 0
    assert "Fits on a100" in excused.stdout
    assert "Ignored: " in excused.stdout


def test_ignoring_an_error_does_not_change_the_verdict(run):
    source = 'import torch; torch.empty(1 << 40, device="cuda")'
    outcome = run(source, "--json", "--ignore", "out-of-memory", "--fail-on", "error")
    assert (outcome.status, outcome.json["failed_on"]) == (1, [])


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        b"\xef\xbb\xbf" + TABLE.replace("\n", "\r\n").encode(),
        TABLE.encode("utf-16"),
        '[tool]\nwindtunnel = { gpu = "l4", fail_on = "Warnings", ignore = "TF32_OFF" }',
    ],
)
def test_the_table_is_read_as_people_save_and_type_it(policy, tmp_path, content):
    assert policy(content) == Policy("warning", ("tf32-off",), "l4", tmp_path / "pyproject.toml")


def test_the_level_of_the_option_wins_and_its_codes_add_to_the_files(policy):
    found = policy(TABLE, "never", ["launch-bound, sync-in-step"])
    assert (found.fail_on, found.ignore) == ("never", ("tf32-off", "launch-bound", "sync-in-step"))


@pytest.mark.parametrize("content", ["[tool.ruff\n", '[project]\ndependencies = ["windtunnel"]'])
def test_a_file_without_the_table_gives_no_defaults(policy, content):
    assert policy(content) == Policy()


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("[tool.windtunnel\n", "not valid TOML"),
        ("[tool]\nwindtunnel = 3", "must be a table"),
        ('[tool.windtunnel]\nignored = ["tf32-off"]', "Did you mean ignore?"),
        ("[tool.windtunnel]\nfail-on = true", "must be text"),
        ("[tool.windtunnel]\nignore = [1]", "must be a list of codes"),
        ('[tool.windtunnel]\nfail-on = "info"', "takes warning, error or never"),
        ('[tool.windtunnel]\nignore = ["tf32-of"]', "Did you mean tf32-off?"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause_and_its_file(policy, content, says):
    with pytest.raises(InputError) as refusal:
        policy(content)
    assert says in str(refusal.value)
    assert "pyproject.toml" in str(refusal.value)
