import json
import pickle

import pytest

from windtunnel.core.secrets import Secrets, mask_command
from windtunnel.rehearsal.measure import read_calibration

VALUE = "Made-Up-Value-123"


@pytest.mark.parametrize(
    "text",
    [
        'API_KEY = "@"',
        'hf_token: str | None = "@"',
        'API_KEY = (\n    "@"\n)',
        'PASSWORD = """\n@\n"""',
        'os.environ["WANDB_API_KEY"] = "@"',
        'os.environ.setdefault("HF_TOKEN", "@")',
        'token = os.getenv("HF_TOKEN") or "@"',
        'parser.add_argument("--hf-token", type=str, default="@")',
        'wandb.login(key="@")',
        'login("@")',
        'requests.get(url, auth=("me", "@"))',
        'client(aws_access_key_id="@", region="x")',
        '{"Authorization": "Bearer @"}',
        "config.db.password = '@'",
        'connect("postgresql://me:@@db/results")',
        'connect("host=db password=@ user=me")',
        'get("https://example.com/data?x=1&token=@&y=2")',
        'post("https://hooks.slack.com/services/T0/B0/@")',
        'os.system("hf auth login --token @")',
        "export HF_TOKEN=@",
        "hub_token: @",
        "# apiKey = '@'",
    ],
)
def test_a_secret_in_source_is_masked_and_the_lines_stay(text):
    text = text.replace("@", VALUE, 1)
    masked = Secrets().mask(text)
    assert VALUE not in masked
    assert masked.count("\n") == text.count("\n")


def test_a_token_is_known_by_its_form():
    assert Secrets().mask(f'load("m", "hf_{"a1" * 17}")') == 'load("m", "***")'


@pytest.mark.parametrize(
    "text",
    [
        'tokenizer.pad_token = "<|endoftext|>"',
        'rows.sort(key="validation_loss")',
        "model = load(name, token=args.token)",
        'token = os.environ["HF_TOKEN"]',
        "train.py --tokens 1e9 --max-tokens 512 --tokenizer gpt2 --metric-key loss",
        "token = logits.argmax(-1)",
        "Backward pass: 12 ms",
        "Time per token: 3 ms",
    ],
)
def test_other_text_is_left_alone(text):
    assert Secrets().mask(text) == text


def test_a_command_is_masked_word_by_word():
    words = [
        "A_SECRET=x",
        "t.py",
        "--password",
        "a 'b",
        "--hf_token=c d",
        "+db.password=e",
        "--use-auth-token",
        "--lr",
        "1",
    ]
    masked = ["A_SECRET=***", "t.py", "--password", "***", "--hf_token=***", "+db.password=***", *words[-3:]]
    assert mask_command(words) == mask_command(masked) == masked


def test_a_shells_line_keeps_all_but_its_secrets():
    masked = ["bash", "-c", "HF_TOKEN=*** python t.py --lr 1 --password ***"]
    assert mask_command(["bash", "-c", "HF_TOKEN=a python t.py --lr 1 --password b"]) == mask_command(masked) == masked


def test_a_known_secret_is_masked_without_its_name(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    monkeypatch.setenv("SERVICE_CREDENTIALS", str(tmp_path))
    secrets = Secrets(["--token", VALUE])
    assert secrets.mask_all({"a": [f"{tmp_path}/{VALUE}", "from-the-environment", 1]}) == {
        "a": [f"{tmp_path}/***", "***", 1]
    }


SCRIPT = f"""
    import sys, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    size = 4096 if device == "cuda" else 8
    model = torch.nn.ModuleDict({{sys.argv[2]: torch.nn.Linear(size, size)}}).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        API_KEY = "{VALUE}"
        model[sys.argv[2]](torch.randn(size, size).to(device)).sum().backward()
        optimizer.step()
"""


def test_no_file_of_a_rehearsal_holds_a_secret(cli, script, tmp_path):
    files = {"--html": tmp_path / "a.html", "--timeline": tmp_path / "a.json", "--snapshot": tmp_path / "a.pickle"}
    options = [word for pair in files.items() for word in pair]
    path = script(SCRIPT, "in-an-argument.py")
    assert cli("run", "--gpu", "a100", "--host-memory", "4GiB", *options, path, "--token", "in-an-argument").status == 0
    for file in files.values():
        assert b"***" in file.read_bytes()
        assert b"in-an-argument" not in file.read_bytes()
    assert "API_KEY = &#34;***&#34;" in files["--html"].read_text()
    assert pickle.loads(files["--snapshot"].read_bytes())["segments"]


def test_a_saved_run_compares_with_its_arguments_masked(cli, script, tmp_path):
    path, saved = script(SCRIPT.replace("[sys.argv[2]]", "['a']").replace("sys.argv[2]", "'a'")), tmp_path / "run.json"
    assert cli("repro", "--save", saved, path, "--token", VALUE).status == 0
    assert VALUE not in saved.read_text()
    saved.write_text(saved.read_text().replace("'***'", VALUE))  # As version 0.1 stored it.
    comparison = cli("repro", "--json", "--against", saved, path, "--token", "another").json["comparison"]
    assert (comparison["verdict"], comparison["setup_differences"]) == ("identical", [])


def test_a_measurement_is_saved_with_its_arguments_masked(cli, script, tmp_path):
    saved = tmp_path / "measured.json"
    assert cli("measure", "--steps", "3", "--save", saved, script(SCRIPT), "--token", VALUE).status == 0
    assert json.loads(saved.read_text())["job"] == ["train.py", "--token", "***"]
    saved.write_text(saved.read_text().replace("***", VALUE))  # As version 0.1 stored it.
    assert read_calibration(saved).job == ["train.py", "--token", "***"]
