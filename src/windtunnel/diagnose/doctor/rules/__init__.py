"""One set of rules for every stack. A rule is a function from a stack to findings, and a family of them is a file."""

from windtunnel.core.results.common import Finding
from windtunnel.diagnose.doctor.rules import (
    architecture,
    companions,
    containers,
    driver,
    flash_attn,
    known_messages,
    leftovers,
    libraries,
    mig,
    publication,
    tensorflow,
    toolkit,
    wheel,
)
from windtunnel.diagnose.doctor.stack import Stack

# From the bottom of the stack upwards, which is the order in which to mend it.
_FAMILIES = (
    driver, mig, containers, wheel, publication, architecture, libraries, companions, toolkit, flash_attn, tensorflow,
    known_messages,
)  # fmt: skip
_SEVERITIES = ("error", "warning", "info")


def judge(stack: Stack) -> list[Finding]:
    """Every finding, the gravest first."""
    findings = [finding for family in _FAMILIES for rule in family.RULES for finding in rule(stack)]
    findings += leftovers.unexplained(stack, findings)
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
