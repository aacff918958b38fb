import shlex
import sys
from pathlib import Path

import pytest

from windtunnel.core.results.seeds import read_study, saved_studies

SQUARES = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int)
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    print("loss=100")
    print(f"loss={options.scale * (options.seed + 1) ** 2} acc={options.seed}")
"""


def test_five_seeds_give_a_mean_a_spread_and_a_saved_study(cli, script):
    script(SQUARES)
    outcome = cli("seeds", "--json", "--python", sys.executable, "train.py", "--seed={seed}")
    report = outcome.json
    assert (outcome.status, report["command"], report["findings"]) == (0, "seeds", [])
    assert [(run["seed"], run["value"]) for run in report["runs"]] == [(0, 1), (1, 4), (2, 9), (3, 16), (4, 25)]
    assert [report["mean"], report["std"], *report["interval"]] == pytest.approx(
        [11, 9.66954, -1.00632, 23.00632], 1e-5
    )
    assert Path(report["runs"][2]["log"]).read_text() == "loss=100\nloss=9 acc=2\n"
    [(folder, saved)] = saved_studies(Path.cwd())
    assert (saved.script, saved.baseline.std) == ("train.py", report["std"])
    assert read_study(folder) == saved


def test_versus_is_paired_and_reuses_the_baseline(study, script):
    script(SQUARES)
    study("--seeds", "1,2", "train.py", "--seed", "{seed}")
    report = study("--seeds", "1-3", "--versus", "--scale 2", "train.py", "--seed", "{seed}").json
    assert [run["reused"] for run in report["runs"] + report["versus"]["runs"]] == [True] * 2 + [False] * 4
    assert [run["value"] for run in report["versus"]["runs"]] == [8, 18, 32]
    test = report["comparison"]
    assert (test["difference"], test["p_value"]) == pytest.approx((29 / 3, 0.10886), 1e-3)
    assert (test["significant"], test["seeds_needed"]) == (False, 6)


def test_a_versus_that_the_script_ignores_is_called_out(study, script):
    script("import sys; print('loss', sys.argv[1])")
    assert "versus-has-no-effect" in study("--versus", "--lr 1", "train.py", "{seed}").findings


def test_runs_without_a_value_are_shown_and_leave_no_verdict(study, seeds, script):
    script("""
        import os, sys
        seed = int(sys.argv[1])
        if seed != 3:
            print("loss =", "nan" if seed == 1 else seed)
        if seed == 2:
            raise ValueError("bad [red]batch\\x1b[2J")
        if seed == 4:
            os.kill(os.getpid(), 9)
    """)
    outcome = study("-n", 6, "train.py", "{seed}")
    assert outcome.statuses == ["ok", "nan", "failed", "no-metric", "failed", "ok"]
    assert (outcome.status, outcome.json["mean"], outcome.json["count"]) == (3, 2.5, 2)
    assert "SIGKILL" in outcome.json["runs"][4]["reason"]
    shown = seeds("-n", 4, "train.py", "{seed}")
    assert "only 1 of 4 seeds" in shown.stdout
    assert r"Seed 2: it exited with status 1, after `ValueError: bad [red]batch\x1b[2J`." in shown.stdout


def test_a_wrong_name_stops_the_study_early_and_costs_no_run(study, script):
    script(SQUARES)
    wrong = study("-n", 3, "--metric", "accuracy", "train.py", "--seed", "{seed}")
    assert wrong.statuses == ["no-metric", "no-metric", "unfinished"]
    assert "`acc`" in wrong.findings["no-metric"]["message"]
    right = study("-n", 3, "--pattern", r"acc=(\d)", "train.py", "--seed", "{seed}")
    assert right.values == [0, 1, 2]
    assert [run["reused"] for run in right.json["runs"]] == [True, True, False]
    assert study("--metric", r"acc=(\d)", "train.py", "--seed", "{seed}").values == [0, 1]


def test_a_module_runs_with_its_arguments_untouched(study, script):
    script("import sys; assert sys.argv[2:] == ['--json', '${seed}', '{a: 1}', 'a b']; print('loss', sys.argv[1])")
    assert study("-m", "train", "{seed}", "--json", "${seed}", "{a: 1}", "a b").values == [0, 1]


def test_each_run_has_an_empty_folder_that_it_may_even_delete(study, script):
    script("""
        import os, sys
        assert os.environ["WINDTUNNEL_RUN_DIR"] == sys.argv[2]
        os.rmdir(sys.argv[2])
        os.mkdir(sys.argv[2])
        open(sys.argv[2] + "/result.json", "w").write('{"loss": %s}' % sys.argv[1])
    """)
    outcome = study("--jobs", 2, "--metric-file", "{dir}/*.json", "train.py", "{seed}", "{dir}")
    assert (outcome.values, outcome.findings) == ([0, 1], {})
    assert Path(outcome.json["runs"][1]["folder"], "result.json").read_text() == '{"loss": 1}'


def test_a_file_that_an_earlier_run_left_is_not_taken_for_a_later_ones(study, script):
    script("""
        import sys
        if sys.argv[1] != "1":
            open("result.json", "w").write('{"loss": %s}' % sys.argv[1])
    """)
    outcome = study("-n", 3, "--metric-file", "result.json", "train.py", "{seed}")
    assert outcome.values == [0, None, 2]
    assert list(outcome.findings) == ["no-metric"]


@pytest.mark.parametrize(("mode", "lowest"), [("a", [0, 1]), ("w", [0, 0])])
def test_of_a_table_that_runs_add_to_each_reads_its_own_rows(study, script, mode, lowest):
    script("""
        import sys
        with open("all.csv", sys.argv[2]) as table:
            if not table.tell():
                table.write("step,loss\\n1,0\\n")
            if sys.argv[1] == "1":
                table.write("2,1\\n")
    """)
    assert study("--pick", "min", "--metric-file", "all.csv", "train.py", "{seed}", mode).values == lowest


def test_jobs_run_side_by_side_on_a_gpu_each(study, script, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    script("""
        import os, sys, time
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        os.mkdir("busy" + gpu)
        os.mkdir("began" + sys.argv[1])
        deadline = time.time() + 20
        while sys.argv[1] == "0" and not os.path.exists("began2") and time.time() < deadline:
            time.sleep(0.01)
        os.rmdir("busy" + gpu)
        print("loss", gpu)
    """)
    outcome = study("-n", 3, "--jobs", 2, "train.py", "{seed}")
    assert outcome.values == [3, 5, 5]
    assert [run["gpu"] for run in outcome.json["runs"]] == ["3", "5", "5"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", 1, "train.py"], "at least two"),
        (["--seeds", "0-4000000000", "train.py"], "from 2 to 10,000"),
        (["--seeds", "1,2,1", "train.py"], "lists 1 twice"),
        (["--seeds", "1,-2", "train.py"], "whole numbers"),
        (["--seeds", "1,2", "-n", 3, "train.py"], "one or the other"),
        (["--jobs", 0, "train.py"], "1 or more"),
        (["--pattern", "(", "train.py"], "not a regular expression"),
        (["--pattern", r"\d+", "train.py"], "needs one group"),
        (["--metric", "", "train.py"], "needs a name"),
        (["--versus", "", "train.py"], "is empty"),
        (["--versus", "--name 'x", "train.py"], "no closing quotation"),
        (["--jobs", 2, "--metric-file", "m.json", "train.py"], "overwrite each other"),
        (["--jobs", 2, "--versus", "x", "--metric-file", "m{seed}.json", "train.py"], "overwrite each other"),
        (["--override-seeds", "train.py", "--seed={seed}"], "takes no seed"),
        (["train.py", "{SEED}"], "Write {SEED} as {seed}"),
        (["--sbatch", "--gpus=1", "train.py"], "needs --slurm"),
        (["--slurm", "--sbatch", "--array=1-3", "train.py"], "cannot set --array"),
        (["--slurm", "--sbatch", "--parsable", "train.py"], "cannot set --parsable"),
        (["--time-limit", "0", "train.py"], "above zero"),
        (["--study", ".", "train.py"], "holds other files"),
        (["--study", "train.py/study", "train.py"], "Not a directory"),
        (["missing.py"], "no script missing.py"),
    ],
)
def test_unusable_input_is_refused_before_any_run(study, script, words, message):
    script("open('ran', 'w')")
    outcome = study(*words)
    assert outcome.status == 2
    assert message in outcome.json["error"]["message"]
    assert sorted(path.name for path in Path().iterdir()) == ["train.py"]


def test_the_default_metric_owns_up_to_the_held_out_ones(study, script):
    script("import sys; print({'loss': sys.argv[1]}); print({'eval_f1': sys.argv[1], 'eval_runtime': 2})")
    assert study("train.py", "{seed}").findings["default-metric"]["message"].endswith("also print `eval_f1`.")
    assert study("--metric", "loss", "train.py", "{seed}").findings == {}


def test_one_name_for_two_splits_is_warned_of_and_the_fix_picks_one(study, script):
    script("import sys; print('Train Epoch: 1 Loss: 0.1'); print(f'Test set: Average loss: 1.{sys.argv[1]}, Acc: 9')")
    mixed = study("--pick", "min", "train.py", "{seed}")
    assert "for test and for train" in mixed.findings["mixed-metrics"]["message"]
    pattern = mixed.findings["mixed-metrics"]["fix"].split("'")[1]
    assert study("--pick", "min", "--pattern", pattern, "train.py", "{seed}").values == [1.0, 1.1]


def test_each_next_command_runs_as_printed_and_leads_to_a_table(cli, script):
    script("import random; random.seed(7); print({'eval_accuracy': random.random()})")
    words, added = ["seeds", "-n", "2", "--fresh", "--metric", "accuracy", "--python", sys.executable, "train.py"], []
    while "\nNext " in (report := cli(*words).stdout):
        words = shlex.split(report.splitlines()[-1])[1:]
        added.append([word for word in words if word.startswith("--")][-1])
        assert len(added) < 4
    assert added == ["--metric", "--override-seeds", "--format"]
    assert r"eval\_accuracy" in report
