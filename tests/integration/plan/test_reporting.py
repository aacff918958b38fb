"""What plan makes of a rehearsal's findings. Nothing here needs transformers."""

import sys
from pathlib import Path

import pytest
from msgspec.structs import fields

from windtunnel.core.results.common import Finding
from windtunnel.core.results.fix import Fix, join_fixes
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


BATCH = Fix(code="batch_size = 2\n(loss / 4).backward()").making("batch-size", 2)
CHECKPOINTS = Fix(code="model.gradient_checkpointing_enable()").making("checkpointing")


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (
            join_fixes(BATCH, Fix(code="liger_kernel"), CHECKPOINTS),
            "--batch-size 2 --accumulate 12 --checkpointing\nliger_kernel",
        ),
        (Fix(code="AdamW8bit(...)").making("8-bit-optimizer"), "--optimizer adamw-8bit"),
        (Fix("", "export PYTORCH_ALLOC_CONF").making("expandable-segments"), "export PYTORCH_ALLOC_CONF"),
        (Fix(code="with torch.autocast(torch.float16):\nscaler = ...").making("fp16"), "--precision fp16"),
        (Fix("", "windtunnel run --gpu l4 ...").making("gpu", "l4"), "--gpu l4"),
        (Fix(code='attn_implementation="sdpa"').making("fused-attention"), 'attn_implementation="sdpa"'),
    ],
)
def test_a_fix_names_plans_options_where_it_has_them(report, given, fix):
    finding = Finding(code="how-to-fit", severity="warning", message="", fix=given)
    assert report([finding], batch_size=8, accumulate=3).findings[0].fix == fix
