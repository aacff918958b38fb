"""Runs a script on several seeds, and says how far its metric moves. `study.run_study` is the way in.

Nothing is imported here, since `worker` starts once for every run.
"""
