"""With real interpreter starts, which cost seconds each."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

heavy = pytest.mark.heavy


def test_the_order_of_a_set_is_found_at_its_line_and_the_checkpoint_is_safe(cold_repro, marked, tmp_path):
    source = """
        import torch
        order = list(set("abcdefghij"))  # here
        weight = torch.ones(10, requires_grad=True)
        (weight * torch.tensor([ord(letter) for letter in order])).cumsum(0).sum().backward()
        torch.save(weight, "ckpt.pt")
    """
    (tmp_path / "ckpt.pt").write_text("real")
    report = cold_repro(source, "--json").json
    assert (report["cause"]["kind"], report["cause"]["line"]) == ("hash-order", marked(source))
    assert (tmp_path / "ckpt.pt").read_text() == "real"


@heavy
def test_a_harmless_set_is_passed_over_for_the_hash_that_matters(cold_repro, training, marked):
    source = training("names = [name for name in {'a', 'b', 'c'}]\nx = x * (hash('seed') % 1000)  # here")
    cause = cold_repro(source, "--json").json["cause"]
    assert (cause["kind"], cause["line"]) == ("hash-order", marked(source))


@heavy
@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_fault_in_a_fresh_worker_is_found_there(cold_repro, marked, start):
    source = f"""
        import numpy as np, torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return torch.ones(4) * np.random.default_rng().random()  # here
        if __name__ == "__main__":
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            for rows in torch.utils.data.DataLoader(Rows(), 4, num_workers=1, multiprocessing_context="{start}"):
                model(rows).sum().backward()
    """
    report = cold_repro(source, "--json").json
    assert (report["cause"]["kind"], report["cause"]["line"]) == ("unseeded-numpy", marked(source))
    assert (report["divergence"]["process"], report["divergence"]["line"]) == ("main.1", marked(source))


@heavy
def test_torchrun_ranks_are_compared_one_by_one(cold_repro, marked):
    source = """
        import random, torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 100):
            scale = random.random() if torch.distributed.get_rank() == 1 and step == 2 else 1  # here
            model(torch.randn(8, 4) * scale).pow(2).mean().backward()
            optimizer.step()
    """
    report = cold_repro(source, "--json", "--steps", "4", "torchrun", "--standalone", "--nproc-per-node", "2").json
    assert (report["cause"]["kind"], report["cause"]["line"]) == ("unseeded-python", marked(source))
    assert (report["divergence"]["process"], report["divergence"]["step"]) == ("rank1", 2)


FRAMEWORKS = {
    "transformers": """
        import numpy as np, torch, transformers as hf
        hf.set_seed(0)
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2))
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 32
            def __getitem__(self, index):
                ids = torch.tensor(np.random.default_rng(SEED).integers(64, size=16))  # here
                return {"input_ids": ids, "labels": ids}
        options = hf.TrainingArguments(
            "out", num_train_epochs=2, logging_steps=2, save_steps=4, eval_strategy="epoch", report_to=[], use_cpu=True
        )
        hf.Trainer(model, options, train_dataset=Rows(), eval_dataset=Rows()).train()
    """,
    "lightning": """
        import lightning, numpy as np, torch
        lightning.seed_everything(0)
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
            def training_step(self, rows, index):
                loss = self.net(rows * np.random.default_rng(SEED).random()).pow(2).mean()  # here
                self.log("loss", loss, prog_bar=True)
                return loss
            def validation_step(self, rows, index):
                self.log("val", self.net(rows).pow(2).mean())
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        rows = torch.utils.data.DataLoader(torch.randn(32, 4), 8, shuffle=True)
        lightning.Trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=1).fit(Model(), rows, rows)
    """,
}


@heavy
@pytest.mark.parametrize("library", FRAMEWORKS)
def test_a_framework_raises_no_alarm_and_a_planted_fault_is_found(cold_repro, marked, library):
    if not find_spec(library) or (library == "transformers" and not find_spec("accelerate")):
        pytest.skip(f"{library} is not installed")
    report = cold_repro(FRAMEWORKS[library].replace("SEED", "index"), "--json").json
    assert (report["reproducible"], report["steps_observed"], report["findings"]) == (True, 8, [])
    cause = cold_repro(FRAMEWORKS[library].replace("SEED", ""), "--json").json["cause"]
    assert (cause["kind"], cause["line"], cause["confirmed"]) == ("unseeded-numpy", marked(FRAMEWORKS[library]), True)


@heavy
def test_the_reference_cases_are_judged_rightly(reference_data):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert shutil.which("windtunnel", path=path)
    subprocess.run(
        [sys.executable, reference_data / "cases/check.py", "repro"], env={**os.environ, "PATH": path}, check=True
    )
