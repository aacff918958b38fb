"""The kernel's part of the sandbox. The supervisor applies it to the process that is about to become the command."""

import json
import os
from typing import TypedDict

from ...core.scratch import Scratch, is_python
from . import landlock, overlay, seccomp
from .layer import Layer
from .parent import Parent


class SandboxConfig(TypedDict):
    """Written by `runtime.sandbox`. Every path is absolute."""

    scratch: str
    layer: str
    """Where diverted writes go: `files/` mirrors the file system, `deleted/` marks removals, `tmp/` is TMPDIR."""
    writable: list[str]
    """Where writes are real."""
    anchors: list[str]
    """Folders where the command is likely to write."""
    skip: list[str]
    """Linux's features to do without."""
    programs: list[str]
    """Those that may start even where nothing can contain them."""
    hides_gpus: bool
    authority: str
    """The certificate with which the parent's gateway signs, as PEM."""


class Confinement(TypedDict):
    """What is in force. `GuardReport` explains the fields."""

    overlaid: list[str]
    ptrace: bool
    landlock: bool
    seccomp: bool


def confine(config: SandboxConfig, command: list[str], *, with_overlay: bool) -> None:
    """Raises OSError where an overlay is wanted and none can be mounted."""
    scratch, skip = Scratch(config["scratch"]), config["skip"]
    parent = Parent(scratch)
    parent.ask("adopt", supervisor=os.getppid())
    state = Confinement(overlaid=[], ptrace=False, landlock=False, seccomp=False)
    if with_overlay and "overlay" not in skip:
        covered, shared_memory = overlay.mount_over(
            config["anchors"], config["writable"], config["layer"], scratch.folder
        )
        state["overlaid"] = covered
        if shared_memory is not None:
            parent.ask_on(parent.dial(), "keep-shared-memory", shared_memory)
        if config["hides_gpus"]:
            overlay.hide(landlock.gpu_devices())
    if "landlock" not in skip:
        state["landlock"] = landlock.confine([*config["writable"], *state["overlaid"]], hides_gpus=config["hides_gpus"])
    # A shell script names folders that no overlay can foresee. Python diverts its own writes there.
    if "ptrace" not in skip and not (state["overlaid"] and is_python(command[0])):
        from . import tracer

        state["ptrace"] = tracer.start(layer_of(config, state))
    state["seccomp"] = "seccomp" not in skip and seccomp.confine(parent)
    with open(scratch.confinement, "w", encoding="utf-8") as file:
        json.dump(state, file)
    if reason := refusal_of(scratch, command):
        with open(scratch.refusal, "w", encoding="utf-8") as file:
            file.write(f"{reason}, with all that it starts. Or name the Python script that it runs.")
        os._exit(1)


def read_confinement(scratch: Scratch) -> Confinement:
    with open(scratch.confinement, encoding="utf-8") as file:
        state: Confinement = json.load(file)
    return state


def refusal_of(scratch: Scratch, command: list[str]) -> str | None:
    """Why the command may not be started, if it may not."""
    if (config := scratch.read_config()["sandbox"]) is None or contains_programs(read_confinement(scratch)):
        return None
    from .programs import ProgramGate

    return ProgramGate(scratch, config["programs"]).refusal(command)


def layer_of(config: SandboxConfig, state: Confinement) -> Layer:
    return Layer(config["layer"], [*config["writable"], *state["overlaid"]])


def contains_programs(state: Confinement) -> bool:
    """Whether the traffic and the writes of any program are held, and not only Python's."""
    return state["seccomp"] and bool(state["landlock"] or state["ptrace"] or state["overlaid"])
