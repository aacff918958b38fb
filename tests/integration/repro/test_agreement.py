import sys

import msgspec
import pytest

from windtunnel.core.results.seeds import SavedStudy, Spread

HARMLESS = {
    "a buffer that is partly used": {"before": "rows = torch.empty(64, 4).clone()\nrows[:32] = x\nx = rows[:32]"},
    "a layer that is never used": {"before": "model.spare = None; model[0].spare = nn.Parameter(torch.empty(3))"},
    "NaNs": {"each": "batch = torch.where(x > 0, x.log(), x)"},
    "timings in a tensor": {"each": "log = torch.tensor([time.time() % 1], dtype=torch.float64).mean().item()"},
    "timings beside the loss": {"after": "print(torch.stack([loss.detach(), torch.tensor(time.perf_counter() % 1)]))"},
    "logging when it is time": {"each": "if time.perf_counter_ns() // 1000 % 2: model[0].weight.norm().item()"},
    "random names": {"before": "import uuid\ntorch.save(x, f'{uuid.uuid4()}-{os.getpid()}.pt')"},
    "seeded workers": {
        "before": """
            options = dict(num_workers=2, shuffle=True, collate_fn=lambda rows: torch.stack(rows) * random.random())
            x = torch.cat(list(torch.utils.data.DataLoader(x, 8, **options)))
        """
    },
    "checkpointing, autocast and a scaler": {
        "before": "from torch.utils.checkpoint import checkpoint\nscaler = torch.amp.GradScaler('cpu')",
        "each": """
            with torch.autocast("cpu"):
                extra = checkpoint(model, x.requires_grad_(), use_reentrant=step % 2).float().mean()
            scaler.scale(extra).backward()
        """,
    },
    "TorchScript": {"before": "model = torch.jit.trace(model, x)"},
    "an LSTM's workspace": {"before": "lstm = nn.LSTM(4, 4)", "each": "batch = lstm(x)[0]"},
    "sparse, complex, bfloat16 and inference mode": {
        "before": "table = nn.Embedding(32, 4, sparse=True)",
        "each": """
            batch = table(torch.arange(32)) + torch.fft.fft(x).conj().imag + x.bfloat16().t().t().float()
            with torch.inference_mode():
                model(x.double().t().reshape(32, 4).to(torch.float32)).tolist()
            torch.func.vmap(torch.func.grad(torch.sin))(x[0]), torch.empty(3, device="meta") + 1
        """,
    },
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_never_reaches_a_result_is_no_difference(repro, training, case):
    outcome = repro(training(**HARMLESS[case]), "--json")
    assert outcome.status == 0, outcome.stdout
    report = outcome.json
    assert (report["reproducible"], report["divergence"], report["cause"]) == (True, None, None)
    assert [finding for finding in report["findings"] if finding["severity"] != "info"] == []


def test_agreement_is_stated_for_what_it_is(repro, training):
    report = repro(training(), "--runs", "3", "--steps", "4").stdout
    assert report.startswith("Reproducible: 3 runs agree to the bit for 4 steps, on cpu.")
    assert "then stopped" in report


def test_a_source_that_happened_not_to_matter_is_a_warning(repro, training, marked):
    source = training(each="if random.random() < 1e-12: batch = -x  # here")
    outcome = repro(source, "--json")
    assert outcome.status == 0
    assert [(found["code"], found["line"]) for found in outcome.json["findings"]] == [("could-differ", marked(source))]


def test_a_compiled_model_runs_eagerly_and_the_report_says_so(repro, training):
    report = repro(training("model = torch.compile(model)"), "--json").json
    assert (report["reproducible"], [finding["code"] for finding in report["findings"]]) == (True, ["not-compiled"])


@pytest.mark.parametrize(
    ("loop", "kind"),
    [("model(x).sum().backward()", "backward"), ("with torch.no_grad(): model(x)", "forward")],
)
def test_steps_are_found_without_an_optimizer(repro, loop, kind):
    source = f"import torch\nmodel, x = torch.nn.PReLU(), torch.ones(2)\nwhile True:\n {loop}"
    report = repro(source, "--json", "--steps", "5").json
    assert (report["reproducible"], report["step_kind"], report["steps_observed"]) == (True, kind, 5)


def test_a_failing_script_gets_no_verdict_and_its_line(repro, training, marked):
    source = training(each="assert step < 3, 'too far'  # here")
    outcome = repro(source, "--json")
    assert (outcome.status, outcome.json["error"]["line"]) == (3, marked(source))
    assert "AssertionError: too far" in outcome.json["error"]["message"]


def test_a_script_that_computes_nothing_gets_no_verdict(repro):
    outcome = repro("print('usage: train.py DATA')")
    assert outcome.status == 3
    assert "nothing to compare" in outcome.stderr


@pytest.mark.parametrize(
    "options",
    [
        ("--runs", "1"),
        ("--steps", "0"),
        ("--steps", "many"),
        ("--tolerance", "1e-3"),
        ("--versus", "'"),
        ("--save", "train.py"),
        ("--save", "absent/run.json"),
        ("--against", "train.py"),
        ("--save", "a", "--against", "a"),
        ("--study", "absent"),
    ],
)
def test_bad_options_are_refused_before_any_run(cold_repro, options):
    outcome = cold_repro("open('ran', 'w')", *options)
    assert outcome.status == 2
    assert "Run 1" not in outcome.stderr


def test_the_recipe_mends_missing_seeds_and_its_lines_do_the_same(repro, training):
    parts = {
        "each": "batch = x * random.random() * np.random.rand()",
        "after": "torch.use_deterministic_algorithms(False)",
    }
    report = repro(training(seeds="", **parts), "--json", "--deterministic").json
    assert report["reproducible"]
    assert report["deterministic"]["slowdown"] > 0
    assert repro(training(seeds="\n".join(report["deterministic"]["lines"]), **parts)).status == 0


def test_the_recipe_names_what_it_cannot_mend(repro, training):
    source = training("torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))\nx = x * np.random.default_rng().random()")
    report = repro(source, "--json", "--deterministic").json
    assert report["cause"]["kind"] == "unseeded-numpy"
    assert "no-deterministic-kernel" in [finding["code"] for finding in report["findings"]]
    assert any("warn_only=True" in line for line in report["deterministic"]["lines"])


def test_a_saved_study_of_the_same_command_gives_the_spread_across_seeds(repro, training, tmp_path):
    study = SavedStudy(
        script="train.py",
        module=None,
        arguments=["--seed", "{seed}"],
        seeding="placeholder",
        python="python",
        torch_version=None,
        metric="loss",
        baseline=Spread(count=5, std=0.25),
    )
    (tmp_path / "windtunnel-seeds/one").mkdir(parents=True)
    (tmp_path / "windtunnel-seeds/one/study.json").write_bytes(msgspec.json.encode(study))
    spread = repro(training(each="batch = x + 1e-2 * random.random()"), "--json").json["spread"]
    assert (spread["across_seeds_std"], spread["seeds"]) == (0.25, 5)
    assert 0 < spread["same_seed_std"] < 0.01


@pytest.mark.parametrize(
    ("each", "options", "arguments", "command"),
    [
        ("", (), ("--seed", "3", "--lr", "1"), "seeds --python {} train.py --seed '{{seed}}' --lr 1"),
        ("", (), ("seed=3",), "seeds --python {} train.py 'seed={{seed}}'"),
        ("", (), (), "seeds --python {} --override-seeds train.py"),
        ("", ("--steps", "2"), (), "repro --python {} --steps all train.py"),
        ("", ("--save", "a b.json"), (), "repro --python {} --against 'a b.json' train.py"),
        ("batch = x * random.random()", ("--runs", "3"), ("a b",), "repro --python {} --runs 3 train.py 'a b'"),
    ],
)
def test_the_report_ends_with_the_next_command(repro, training, each, options, arguments, command):
    ending = repro(training(each=each), *options, arguments=arguments).stdout.partition("\nNext ")[2]
    assert f"  windtunnel {command.format(sys.executable)}\n" in ending
