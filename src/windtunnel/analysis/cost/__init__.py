"""From time to money."""

from windtunnel.analysis.cost.bill import Costed, WholeLength, cost_of_steps
from windtunnel.analysis.cost.terms import Length, Terms

__all__ = ["Costed", "Length", "Terms", "WholeLength", "cost_of_steps"]
