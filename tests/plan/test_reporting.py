"""What plan makes of a rehearsal's findings. Nothing here needs transformers."""

import sys
from pathlib import Path

import pytest
from msgspec.structs import fields

from windtunnel.core.results.common import Finding
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal.plan import Choices, draft_plan, rehearse_plan
from windtunnel.rehearsal.policy import Policy, apply_policy
from windtunnel.runtime import Interpreter


@pytest.fixture
def report(config):
    """Of a plan whose rehearsal gave these findings."""

    def make(findings, policy=None, **choices):
        draft = draft_plan(str(config("llama")), Choices(**choices), Interpreter(Path(sys.executable), "3.12", "2.13"))
        empty = {each.name: None for each in fields(RunReport) if each.required}
        rehearsed = apply_policy(RunReport(**empty | {"findings": findings, "assumptions": []}), policy or Policy())
        return rehearse_plan(draft, None, policy or Policy(), lambda *_: (rehearsed, None))[0]

    return make


def test_a_plans_own_findings_fail_it_and_can_be_ignored(report):
    policy = Policy("warning", ("plan-beyond-context", "tf32-off"))
    judged = report([Finding(code="tf32-off", severity="warning", message="")], policy, seq=4096, precision="fp16-true")
    assert [each.code for each in judged.findings] == judged.failed_on == ["plan-fp16-weights"]
    assert judged.ignored == ["tf32-off", "plan-beyond-context"]


@pytest.mark.parametrize(
    ("code", "way", "lines", "fix"),
    [
        (
            "how-to-fit",
            "batches of 2, the loss in chunks and checkpointing",
            "batch_size = 2\n(loss / 4).backward()\n# step()\nliger_kernel\nmodel.gradient_checkpointing_enable()",
            "--batch-size 2 --accumulate 12 --checkpointing\nliger_kernel",
        ),
        ("how-to-fit", "an 8-bit optimizer", "bitsandbytes.optim.AdamW8bit(...)", "--optimizer adamw-8bit"),
        ("how-to-fit", "expandable segments", "export PYTORCH_ALLOC_CONF", "export PYTORCH_ALLOC_CONF"),
        ("no-mixed-precision", "", "with torch.autocast(torch.float16):\nscaler = ...", "--precision fp16"),
        ("smaller-card-would-do", "", "windtunnel run --gpu l4 ...", "--gpu l4"),
    ],
)
def test_a_fix_names_plans_options_where_it_has_them(report, code, way, lines, fix):
    finding = Finding(code=code, severity="warning", message=f"It should fit with {way}, at about 9 GiB.", fix=lines)
    assert report([finding], batch_size=8, accumulate=3).findings[0].fix == fix
