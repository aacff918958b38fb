"""A rehearsal of a plan's script, reported as the plan's."""

import linecache
import tempfile
from collections.abc import Callable
from dataclasses import replace as change
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from windtunnel.core.errors import InputError, NoVerdictError
from windtunnel.core.results.common import by_severity
from windtunnel.core.results.run import PlanReport, RunReport
from windtunnel.rehearsal.fit.largest import Search
from windtunnel.rehearsal.plan.draft import Draft
from windtunnel.rehearsal.plan.fixes import with_options
from windtunnel.rehearsal.plan.remarks import explain_failure, plan_assumptions, plan_findings
from windtunnel.rehearsal.policy import Policy, apply_policy
from windtunnel.rehearsal.rehearse import Rehearsed
from windtunnel.runtime import Job

SCRIPT_NAME = "<plan>"
"""In a report, the script that `--print-script` prints."""
_SEARCHED_FIELDS = {"batch": "batch_size", "batch-size": "batch_size", "seq": "seq", "image-size": "image_size"}


def rehearse_plan(
    draft: Draft,
    search: Search | None,
    policy: Policy,
    rehearse: Callable[[Job, Search | None], tuple[RunReport, Rehearsed]],
) -> tuple[PlanReport, Rehearsed]:
    """`policy` is the one that `rehearse` applies, and here covers the plan's own findings too."""
    plan, arguments = draft.plan, ["--random-weights"] if draft.model.has_weights else []
    if search:
        field, search = _aim(search, draft)
        arguments.append(f"{search.option}={getattr(plan, field)}")
    # A report quotes the lines that it names, and by then the file is gone.
    linecache.cache[SCRIPT_NAME] = len(draft.script), None, draft.script.splitlines(keepends=True), SCRIPT_NAME
    with tempfile.TemporaryDirectory(prefix="windtunnel-plan-") as folder:
        script = Path(folder) / "planned_job.py"
        script.write_text(draft.script, "utf-8")
        try:
            report, rehearsed = rehearse(Job(script, None, tuple(arguments)), search)
        except NoVerdictError as error:
            file = SCRIPT_NAME if error.file == str(script) else error.file
            raise explain_failure(str(error), draft) or NoVerdictError(str(error), file=file, line=error.line) from None
    report = _rename(report, str(script))
    if search and report.fit:
        plan = replace(plan, **{field: report.fit.reported_value})
    findings = [*(with_options(each, plan) for each in report.findings), *plan_findings(plan, draft.model)]
    judged = apply_policy(replace(report, findings=by_severity(findings)), policy)
    assumptions = [*plan_assumptions(plan), *report.assumptions]
    report = replace(judged, ignored=[*report.ignored, *judged.ignored], assumptions=assumptions)
    return PlanReport(**asdict(report), plan=plan), rehearsed


def check_global_batch(search: Search | None) -> None:
    if search and _field_of(search) != "batch_size":
        raise InputError("--global-batch is kept by changing the batch. Search that, with --fit=--batch-size.")


def _field_of(search: Search) -> str | None:
    return _SEARCHED_FIELDS.get(search.option.strip("-= ").lower().replace("_", "-"))


def _aim(search: Search, draft: Draft) -> tuple[str, Search]:
    field = _field_of(search)
    if field is None or getattr(draft.plan, field) is None:
        size = "--seq" if draft.plan.seq else "--image-size"
        raise InputError(f"This plan can search --fit=--batch-size or --fit={size}, not {search.option[:40]!r}.")
    most = search.most
    if field == "seq" and (longest := draft.model.longest_seq) and (draft.model.has_position_table or not most):
        most = min(most or longest, longest)
    return field, change(search, option="--" + field.replace("_", "-"), most=most)


def _rename(value: Any, path: str) -> Any:
    if isinstance(value, Struct):
        return replace(value, **{name: _rename(each, path) for name, each in asdict(value).items()})
    if isinstance(value, list):
        return [_rename(each, path) for each in value]
    # A fix keeps its parts, and names no file by its path.
    return value.replace(path, SCRIPT_NAME) if type(value) is str else value
