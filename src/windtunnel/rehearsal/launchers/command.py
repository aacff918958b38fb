"""From a command line, with or without a launcher, to the job and its ranks."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.launchers.accelerate import read_accelerate
from windtunnel.rehearsal.launchers.options import Line, read_deepspeed, read_torchrun
from windtunnel.rehearsal.world import World, make_world
from windtunnel.runtime import Job, make_job

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate-launch",
    "deepspeed.launcher.runner": "deepspeed",
}
_PROGRAMS = ("torchrun", "accelerate", "accelerate-launch", "deepspeed")


def read_command(
    words: Sequence[str] | None,
    module: bool | None,
    gpus: int | None,
    gpus_per_node: int | None = None,
    rank: int = 0,
    python: Path | None = None,
) -> tuple[Job, World]:
    """`python` is the user's interpreter, whose Accelerate reads an `accelerate launch` line."""
    variables, words = _split_variables(_unquote(list(words or ())))
    launcher, rest = _find_launcher(words, module)
    if launcher is None:
        return make_job(words, module), replace(make_world(gpus, gpus_per_node, rank), variables=variables)
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    present = gpus_per_node or (len(visible.split(",")) if visible else None)
    if launcher == "accelerate-launch":
        line = read_accelerate(rest, gpus or present or 1, variables, python)
    else:
        line = read_deepspeed(rest) if launcher == "deepspeed" else read_torchrun(launcher, rest)
    per_node = _agree("--gpus-per-node", gpus_per_node, line.gpus_per_node, "GPUs on each machine") or present
    if per_node is None and line.nodes and gpus:
        per_node = max(gpus // line.nodes, 1)
    if per_node is None and gpus is None:
        raise InputError(f"{launcher} would use every GPU of the machine. Say how many that is with --gpus, before it.")
    if per_node == 1 and line.nodes is None and (gpus or 1) > 1:
        raise InputError(f"The line starts one process. Give it --nproc-per-node {gpus}, or leave out the launcher.")
    total = _agree("--gpus", gpus, per_node * line.nodes if per_node and line.nodes else None, "GPUs in all")
    if per_node and total and total < per_node:
        raise InputError(f"--gpus is {total}, but the launcher's line starts {per_node} on each machine. Leave it out.")
    world = make_world(total, per_node, rank, is_launched=line.is_distributed)
    world = replace(world, variables=variables | line.variables, rank_option=line.rank_option)
    return _job_of(launcher, line), world


def _unquote(words: list[str]) -> list[str]:
    """A whole line pasted between quotes."""
    if len(words) == 1 and " " in words[0].strip() and not _is_file(words[0]):
        try:
            split = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", words[0]))
        except ValueError:
            return words
        if _find_launcher(_split_variables(split)[1], None)[0]:
            return split
    return words


def _is_file(word: str) -> bool:
    try:
        return Path(word).is_file()
    except OSError:
        return False


def _split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    count = next((i for i, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word) or _is_file(word)), len(words))
    return {name: value for name, _, value in (word.partition("=") for word in words[:count])}, words[count:]


def _find_launcher(words: list[str], module: bool | None) -> tuple[str | None, list[str]]:
    program = Path(words[0]).name if words else ""
    if module:
        return _MODULES.get(program), words[1:]
    if _PYTHON.fullmatch(program):
        rest = [*words[1:]]
        while rest[:1] in (["-u"], ["-B"]):
            del rest[0]
        return _find_launcher(rest[1:], True) if rest[:1] == ["-m"] else (None, words)
    if program == "accelerate":
        if words[1:2] != ["launch"]:
            raise InputError("Of accelerate's commands only `accelerate launch` starts a script.")
        return "accelerate-launch", words[2:]
    return program if program in _PROGRAMS else None, words[1:]


def _agree(option: str, ours: int | None, theirs: int | None, what: str) -> int | None:
    if ours is not None and theirs is not None and ours != theirs:
        raise InputError(f"{option} is {ours}, but the launcher's line starts {theirs} {what}. Give only one of them.")
    return theirs if ours is None else ours


def _job_of(launcher: str, line: Line) -> Job:
    if not line.words:
        raise InputError(f"The {launcher} line names no script. It comes after the launcher's options.")
    return make_job(line.words, line.is_module or None)
