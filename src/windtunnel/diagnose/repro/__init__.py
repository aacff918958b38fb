"""Runs a script again and again, finds where two runs part, and confirms the cause by experiment."""
