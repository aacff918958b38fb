"""One real run of the script, and what its probe wrote."""

import json
import re
import shlex
from typing import Literal

import msgspec

from windtunnel.core.errors import NoVerdictError
from windtunnel.core.results.guard import GuardReport
from windtunnel.runtime import Interpreter, Job, Limits, Output, SandboxPolicy, explain_cut, run_child

_KINDS = (None, "forward", "backward", "optimizer")
_NO_CUDA = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are available")


class Probed(msgspec.Struct, frozen=True):
    failure: tuple[str, str | None, int | None] | None = None
    """The message, file and line."""
    step_kind: Literal["optimizer", "backward", "forward"] | None = None
    seconds: list[float] = []
    """Of each step after the first."""
    device_name: str | None = None
    """None where the script used no GPU."""
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    flops_per_step: int | None = None


def probe(
    job: Job,
    interpreter: Interpreter,
    *,
    steps: int,
    count_flops: bool,
    limits: Limits,
    sandbox: SandboxPolicy,
    output: Output,
) -> tuple[Probed, GuardReport]:
    settings = {"steps": steps, "count_flops": count_flops}
    with run_child(
        job,
        interpreter,
        "probes.measure",
        settings,
        limits=limits,
        sandbox=sandbox,
        output=output,
    ) as child:
        found = [
            msgspec.convert(json.loads(each.read_text()), Probed) for each in sorted(child.folder.glob("*.measured"))
        ]
        if not found and (child.ending != "exited" or child.returncode):
            raise explain_cut(child, "before it was timed")
    # Training before inference, and either before a failure. Of failures, a launcher's follows from its rank's.
    probed = max(reversed(found), key=lambda each: _KINDS.index(each.step_kind), default=Probed())
    if probed.failure:
        message, source, line = probed.failure
        raise NoVerdictError(message + _hint(message, job), file=source, line=line)
    return probed, child.guard


def _hint(failure: str, job: Job) -> str:
    command = shlex.join(["windtunnel", "run", *job.words])
    if _NO_CUDA.search(failure):
        return f"\n`measure` needs a real GPU, and torch finds none here. This needs none: {command}"
    if "OutOfMemoryError" in failure:
        return f"\nTo see what takes the memory, and what to change, name this card with --gpu in: {command}"
    return ""
