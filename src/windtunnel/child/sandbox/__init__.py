"""Keeps the job from changing anything outside itself. `runtime.sandbox` is the parent's side."""
