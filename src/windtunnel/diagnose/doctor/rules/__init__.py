"""One set of rules for every stack. A rule is a function from a stack to findings, and a family of them is a file."""

from windtunnel.core.results.common import Finding, by_severity
from windtunnel.diagnose.doctor.rules import driver, messages, packages, wheel
from windtunnel.diagnose.doctor.stack import Stack

# From the bottom of the stack upwards, which is the order in which to mend it.
_FAMILIES = (driver, wheel, packages, messages)


def judge(stack: Stack) -> list[Finding]:
    """Every finding, the gravest first."""
    findings = [finding for family in _FAMILIES for rule in family.RULES for finding in rule(stack)]
    findings += messages.unexplained(stack, findings)
    return by_severity(findings)
