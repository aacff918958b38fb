"""The tables of docs/findings.md are made from the registry. `make docs` writes them again."""

import re
from pathlib import Path

import pytest
from msgspec.structs import fields

from windtunnel.core.results.codes import REGISTRY, Code
from windtunnel.core.results.common import Finding
from windtunnel.core.results.run import RunReport
from windtunnel.rehearsal.policy import Policy, apply_policy, read_policy

MANUAL = Path(__file__).parents[3] / "docs" / "findings.md"


def table(topic):
    kinds = {code: kind for code, kind in REGISTRY.items() if kind.topic == topic}
    if any(kind.fix for kind in kinds.values()):
        rows = [f"| `{code}` | {kind.meaning} | {kind.fix} |".replace("|  |", "| |") for code, kind in kinds.items()]
        return ["| Code | What was seen | Fix |", "|---|---|---|", *rows]
    return ["| Code | Meaning |", "|---|---|", *(f"| `{code}` | {kind.meaning} |" for code, kind in kinds.items())]


def with_tables(manual):
    pattern = re.compile(r"^(## ([^\n]+)\n(?:(?!\n## ).)*?)^\| Code \|(?:[^\n]+\n)+", re.MULTILINE | re.DOTALL)
    return pattern.sub(lambda match: match[1] + "\n".join([*table(match[2]), ""]), manual)


def test_the_manual_has_the_registrys_tables():
    manual = MANUAL.read_text()
    assert manual == with_tables(manual), "Run `make docs`."
    assert re.findall(r"^\| `([a-z0-9-]+)` \|", manual, re.MULTILINE) == list(REGISTRY)


@pytest.mark.parametrize("code", REGISTRY)
def test_a_code_has_its_own_name_and_can_be_ignored(code):
    assert getattr(Code, code.upper().replace("-", "_")) == code
    assert read_policy(None, ignore=[code.upper()]).ignore == (code,)


def test_a_finding_that_is_not_registered_fails_the_tests(monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_DEBUG", "1")
    empty = {each.name: None for each in fields(RunReport) if each.required}
    report = RunReport(**empty, findings=[Finding(code="brand-new", severity="info", message="")])
    with pytest.raises(LookupError, match="brand-new must be registered"):
        apply_policy(report, Policy())


if __name__ == "__main__":
    MANUAL.write_text(with_tables(MANUAL.read_text()))
