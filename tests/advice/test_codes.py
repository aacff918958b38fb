"""The source, the list that `--ignore` checks against and docs/findings.md name the same codes."""

import ast
import re
from pathlib import Path

import windtunnel
from windtunnel.rehearsal.policy import known_codes

SOURCE = Path(windtunnel.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs" / "findings.md"
# All that can add a finding to a report of `run` or `plan`.
REACHED = (
    "analysis/advice/*.py",
    "rehearsal/**/*.py",
    "analysis/timing/*.py",
    "analysis/memory/*.py",
    "analysis/cost/bill.py",
    "analysis/cost/pricing.py",
)
# Tables whose keys become codes. A table of this kind with another name must be added here.
TABLES = ("_NOT_REACHED", "_CODES", "_UNSEEN_KERNELS")


def texts(node):
    strings = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))
    return {text for text in strings if re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", text)}


def codes_in(tree):
    """Those given to a Finding or to a helper that makes one, and where a code is computed, what it is taken from."""
    calls = [each for each in ast.walk(tree) if isinstance(each, ast.Call) and isinstance(each.func, ast.Name)]
    given = [word.value for call in calls if call.func.id == "Finding" for word in call.keywords if word.arg == "code"]
    given += [call.args[0] for call in calls if call.func.id.endswith("_finding") and call.args]
    codes = {code for each in given for code in texts(each)}
    if any(isinstance(each, ast.Name | ast.Attribute | ast.Call) for each in given):
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in TABLES:
                is_by_value = ast.unparse(node.targets[0]) == "_CODES"
                codes |= {each.value for each in (node.value.values if is_by_value else node.value.keys)}
    return codes


def test_every_code_in_the_source_is_known_to_ignore():
    files = [file for pattern in REACHED for file in SOURCE.glob(pattern) if file.parent.name != "measure"]
    assert {code for file in files for code in codes_in(ast.parse(file.read_text()))} == set(known_codes())


def test_the_manual_explains_every_code_once():
    assert sorted(re.findall(r"^\| `([a-z0-9-]+)` \|", MANUAL.read_text(), re.MULTILINE)) == sorted(known_codes())
