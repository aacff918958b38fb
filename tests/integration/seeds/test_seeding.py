import json
import random
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np

DRAWS = "import random; print('loss', random.random())"


def test_with_no_placeholder_the_seed_is_set_from_outside_even_without_torch(cli, script):
    venv.create("bare")
    script(DRAWS)
    report = cli("seeds", "--json", "-n", 2, "--python", "bare", "train.py", "--out", "runs/{seed}").json
    assert [run["value"] for run in report["runs"]] == [random.Random(seed).random() for seed in (0, 1)]
    assert (report["seeding"], report["findings"]) == ("outside", [])


def test_numpy_torch_and_the_hash_seed_are_set_and_a_checkpoint_is_seen(study, script):
    script("""
        import os, pickle, sys
        assert "numpy" not in sys.modules
        import numpy as np
        seed = int(os.environ["WINDTUNNEL_SEED"])
        assert os.environ["PYTHONHASHSEED"] == str(seed)
        print("loss", np.random.rand())
        if seed == 0:  # Spares the seconds that torch takes to import.
            sys.exit(open("model.pt", "w").close())
        import torch
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(seed))
        for function in (np.random.seed, torch.manual_seed, torch.save):
            assert pickle.loads(pickle.dumps(function)) is function
        torch.save({}, "model.pt")
    """)
    outcome = study("train.py")
    assert outcome.values == [np.random.RandomState(seed).rand() for seed in (0, 1)]
    assert "model.pt" in outcome.findings["runs-overwrite"]["message"]


def test_a_fixed_seed_after_one_that_varies_is_warned_of(study, script):
    script("def manual_seed(seed): pass\ndef save(obj, f): pass\nclass serialization: save = save", "torch.py")
    script("""
        import sys, torch
        torch.manual_seed(int(sys.argv[1]))
        torch.manual_seed(42)
        print("loss", sys.argv[1])
    """)
    finding = study("train.py", "{seed}").findings["seed-is-fixed"]
    assert (finding["severity"], finding["line"]) == ("warning", 3)


def test_a_seed_that_the_script_overrides_is_traced_to_its_line_and_can_be_varied(study, script):
    script("""
        import random
        random.seed(a=7)
        print("loss", random.random())
    """)
    flat = study("train.py")
    finding = flat.findings["seed-has-no-effect"]
    assert (Path(finding["file"]).name, finding["line"], flat.json["std"]) == ("train.py", 2, 0)
    assert "random.seed(7)" in finding["message"]
    varied = study("--override-seeds", "train.py")
    assert varied.values[0] == random.Random(7).random() != varied.values[1]
    assert varied.findings == {}


def test_a_seed_that_changes_nothing_gives_no_verdict_on_a_difference(study, script):
    script("import sys; print('loss', len(sys.argv))")
    outcome = study("--versus", "more", "train.py", "{seed}")
    assert (outcome.status, outcome.json["comparison"]["significant"]) == (3, None)
    assert "seed-has-no-effect" in outcome.findings


def test_spawned_workers_and_ranks_differ_from_each_other_and_repeat(study, script):
    script("""
        import multiprocessing, os, random, subprocess, sys

        def draw():
            print('loss', random.random())

        if __name__ == "__main__":
            draw()
            for rank in "01":
                worker = multiprocessing.get_context("spawn").Process(target=draw)
                worker.start()
                worker.join()
                subprocess.run([sys.executable, "-c", sys.argv[1]], env={**os.environ, "RANK": rank})
    """)
    report = study("--versus", "again", "train.py", DRAWS).json
    draws, again = (
        [Path(run["log"]).read_text().splitlines() for run in r["runs"]] for r in (report, report["versus"])
    )
    assert len({*draws[0], *draws[1]}) == 10
    assert draws == again


def test_the_script_sees_what_plain_python_shows_it(study, script, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 1")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    script("""
        import json, sys, sitecustomize
        print(json.dumps([sys.argv, sys.path, __name__, __file__, sitecustomize.MARK]))
    """)
    plainly = subprocess.run([sys.executable, "train.py"], capture_output=True, check=True).stdout
    assert json.loads(Path(study("train.py").json["runs"][0]["log"]).read_text()) == json.loads(plainly)


def test_a_run_that_resumes_from_anothers_checkpoint_is_called_out(study, script):
    script("""
        import os, pathlib
        checkpoint = pathlib.Path("last.ckpt")
        step = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1
        pathlib.Path("last.tmp").write_text(str(step))
        os.replace("last.tmp", checkpoint)
        open("history.txt", "a").write("shared on purpose")
        print("loss", step)
    """)
    findings = study("train.py").findings
    assert list(findings) == ["runs-share-state"]
    assert "read last.ckpt," in findings["runs-share-state"]["message"]
