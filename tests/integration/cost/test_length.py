import textwrap

import pytest

from windtunnel.analysis.cost import Length
from windtunnel.core.results.run import Time
from windtunnel.core.trace.entries import Batch, Collective, End, PlannedSteps, Schedule, StepEnds
from windtunnel.core.trace.shared import Context, Group
from windtunnel.core.trace.trace import Trace
from windtunnel.rehearsal.attempt import Attempt
from windtunnel.rehearsal.report.whole_run import UnknownLengthError, find_length

TRAIN, EVALUATION = Batch(0, 101), Batch(1, 5000)


def length_of(step, given=None, *, ending="steady", tokens=None, gpus=1, factor=1):
    """Of four steps, each with the entries that `step` gives for its number."""
    entries = [entry for number in range(4) for entry in (*step(number), StepEnds("optimizer"))]
    time = Time(tokens_per_step=tokens)
    length = find_length(Attempt(Trace([*entries, End(ending)]), None), time, gpus, given or Length(), factor)
    return length and length.steps


def collective(operation, phase, ranks):
    return Collective(Context(0, phase, "Model.layer", None), operation, 1 << 20, Group(list(range(ranks)), 8))


@pytest.mark.parametrize(
    ("step", "steps"),
    [
        (lambda n: [Schedule("OneCycleLR", 5000, n)], 5000),
        (lambda n: [Schedule("LambdaLR", 5000, 8 * n)], 625),
        (lambda n: [Schedule("LambdaLR", 5000, 4000 + n)], 1000),
        (lambda n: [TRAIN, Schedule("CosineAnnealingLR", 90, 0)], 90 * 101),
        (lambda n: [Schedule("LinearLR", 50, n), Schedule("CosineAnnealingLR", 900, n)], 900),
        (lambda n: [PlannedSteps("Trainer", 77), Schedule("LambdaLR", 5000, n)], 77),
        (lambda n: [TRAIN], None),
        (lambda n: [Schedule("CosineAnnealingLR", 90, 0)], None),
        (lambda n: [TRAIN, Schedule("CosineAnnealingLR", 100_000, 0)], None),
        (lambda n: [Schedule("CosineAnnealingLR", 2, n)], None),
        (lambda n: [PlannedSteps("Lightning", -1)], None),
    ],
    ids=[
        *("by-step", "once-a-rank", "resumed", "by-epoch", "longest", "library-first", "nothing", "no-loader"),
        *("waits-for-warm-up", "already-past", "endless"),
    ],
)
def test_reads_the_length_from_the_script_or_not_at_all(step, steps):
    assert length_of(step) == steps


def test_a_script_that_ended_took_the_steps_that_were_seen():
    assert length_of(lambda n: [Schedule("OneCycleLR", 5000, n)], ending="script-ended") == 4


def test_the_users_length_overrules_the_scripts():
    assert length_of(lambda n: [PlannedSteps("Trainer", 77)], Length(steps=9)) == 9


def test_epochs_go_by_the_training_loader_and_its_accumulation():
    def step(number):
        return [TRAIN] * 4 + [EVALUATION] * 50 * (number == 2)

    assert length_of(step, Length(epochs=2)) == 2 * 26
    assert length_of(step, Length(epochs=2), factor=5) == 2 * 6


@pytest.mark.parametrize(
    ("shared", "steps"),
    [
        (collective("all_reduce", "backward", 8), 125),
        (collective("all_gather", "forward", 8), 125),
        (collective("all_reduce", "forward", 2), 250),
    ],
    ids=["data-parallel", "sharded", "tensor-parallel"],
)
def test_tokens_count_once_for_each_rank_with_data_of_its_own(shared, steps):
    assert length_of(lambda n: [shared], Length(tokens=10**6), tokens=1000, gpus=8) == steps


@pytest.mark.parametrize(
    ("entries", "given", "tokens", "reason"),
    [
        ([], Length(tokens=5), None, "embedding"),
        ([collective("send", "forward", 8)], Length(tokens=5), 10, "pass activations"),
        ([], Length(epochs=1), None, "DataLoader"),
        ([Batch(0, None)], Length(epochs=1), None, "no length"),
    ],
)
def test_says_why_a_unit_cannot_be_turned_into_steps(entries, given, tokens, reason):
    with pytest.raises(UnknownLengthError, match=reason):
        length_of(lambda n: entries, given, tokens=tokens)


def test_a_rehearsal_is_costed_for_the_scripts_own_length(cli, warm, script):
    path = script("""
        import torch
        from torch.optim import lr_scheduler

        model = torch.nn.Sequential(torch.nn.Embedding(50, 64), torch.nn.Linear(64, 50)).cuda()
        loader = torch.utils.data.DataLoader(torch.zeros(400, 16, dtype=torch.long), batch_size=4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        phases = [lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 25)]
        schedule = lr_scheduler.SequentialLR(optimizer, phases, [5])
        for epoch in range(30):
            for number, batch in enumerate(loader):
                model(batch.cuda()).sum().backward()
                if number % 2:
                    optimizer.step()
            schedule.step()
    """)
    outcome = cli("run", "--json", "--price", "3,60 €", "--margin", "50%", "--deadline", "1ms", path)
    cost, time = outcome.json["cost"], outcome.json["time"]
    assert (cost["total_steps"], cost["length_basis"]) == (1500, "30 epochs, by its SequentialLR")
    assert time["total_seconds"] == pytest.approx(1.5 * 1500 * time["step_seconds"])
    assert (cost["total"], cost["currency"]) == (pytest.approx(time["total_seconds"] / 1000), "EUR")
    assert (outcome.status, outcome.json["findings"][0]["code"]) == (1, "over-deadline")


_DATA = """
    import torch
    rows = [{"x": torch.zeros(8)} for _ in range(400)]
"""


@pytest.mark.parametrize(
    ("library", "source", "basis"),
    [
        (
            "transformers",
            """
            from transformers import Trainer, TrainingArguments

            class Model(torch.nn.Linear):
                def forward(self, x):
                    return {"loss": super().forward(x).sum()}

            options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=3)
            Trainer(Model(8, 8), TrainingArguments("out", report_to=[], **options), train_dataset=rows).train()
            """,
            "by Trainer",
        ),
        (
            "lightning",
            """
            import lightning

            class Model(lightning.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.layer = torch.nn.Linear(8, 8)

                def training_step(self, batch):
                    return self.layer(batch["x"]).sum()

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), lr=0.1)

            trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=2, logger=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(rows, batch_size=4))
            """,
            "by Lightning",
        ),
        (
            "transformers",
            """
            from transformers.optimization import get_cosine_schedule_with_warmup

            model = torch.nn.Linear(8, 8).cuda()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            schedule = get_cosine_schedule_with_warmup(optimizer, 10, 150)
            for row in rows[:150]:
                model(row["x"].cuda()).sum().backward()
                optimizer.step()
                schedule.step()
            """,
            "by its LambdaLR",
        ),
    ],
    ids=["trainer", "lightning", "warm-up-schedule"],
)
def test_a_librarys_own_count_is_read(cli, warm, script, library, source, basis):
    pytest.importorskip(library)
    cost = cli("run", "--json", script(textwrap.dedent(_DATA) + textwrap.dedent(source))).json["cost"]
    assert (cost["total_steps"], cost["length_basis"]) == (150, basis)
