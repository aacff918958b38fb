"""Runs a script again and again, finds where two runs diverge, and confirms the cause by experiment."""
