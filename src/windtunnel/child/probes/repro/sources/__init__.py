"""Each way in which two runs can come to differ: how to notice it, and how to pin it.

The names given to `Probe.meet` are the keys of `windtunnel.diagnose.repro.catalog`.
"""
