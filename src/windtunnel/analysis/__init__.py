"""Pure functions of a trace and a card: memory, time, cost and advice."""
