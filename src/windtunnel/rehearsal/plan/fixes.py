"""A finding's fix as plan's own options, where the advice speaks of a script's lines."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from windtunnel.core.results.common import Finding
from windtunnel.core.results.run import Plan

_WAY = re.compile(r"fit with (.*?), at about")


def with_options(finding: Finding, plan: Plan) -> Finding:
    """What plan has no option for stays as it is, for the printed script."""
    if not finding.fix or not (changes := list(_changes(finding, plan))):
        return finding
    replaced = re.compile("|".join(lines for _, lines in changes))
    left = [line for line in finding.fix.splitlines() if not replaced.search(line)]
    return replace(finding, fix="\n".join([" ".join(options for options, _ in changes), *left]))


def _changes(finding: Finding, plan: Plan) -> Iterator[tuple[str, str]]:
    """Options, each with a pattern for the lines that they stand in for."""
    code, fix = finding.code, finding.fix or ""
    way = found[1] if code == "how-to-fit" and (found := _WAY.search(finding.message)) else ""
    if size := re.search(r"1/(\d+) of the batch|batches of ([\d,]+)", way):
        yield _batch(plan, plan.batch_size // int(size[1]) if size[1] else int(size[2].replace(",", "")))
    if "checkpointing" in way:
        yield "--checkpointing", "checkpoint|In place of each call"
    if "8-bit" in way:
        yield "--optimizer adamw-8bit", "8bit"
    if "autocast" in way:
        yield f"--precision {'fp16' if 'fp16' in way else 'bf16'}", "autocast|[sS]caler"
    if plan.attention == "eager" and (code == "attention-by-hand" or "fused attention" in way):
        yield "--attention sdpa", "(?i:attn|attention)"
    if code == "no-mixed-precision":
        yield f"--precision {'bf16' if 'bfloat16' in fix else 'fp16'}", ""
    elif code == "bf16-not-on-card":
        yield "--precision fp16", ""
    elif code == "tf32-off" and plan.precision == "fp32":
        yield "--precision tf32", ""
    elif code == "exposed-communication" and "MixedPrecisionPolicy" in fix:
        yield f"--precision {'bf16' if 'bfloat16' in fix else 'fp16'}", ""
    elif code == "smaller-card-would-do" and (card := re.search(r"--gpu \S+", fix)):
        yield card[0], ""


def _batch(plan: Plan, size: int) -> tuple[str, str]:
    size = max(size, 1)
    count = plan.accumulate * -(-plan.batch_size // size)
    return f"--batch-size {size}" + f" --accumulate {count}" * (not plan.inference), r"batch_size|backward|step\("
