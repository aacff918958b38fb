"""The commands for after a real run, or a real failure: `doctor`, `oom`, `repro` and `seeds`."""
