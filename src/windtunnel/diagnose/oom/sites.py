"""From a recorded stack to the line worth naming."""

import re
from functools import lru_cache

from windtunnel.core.results.oom import Site, Stage

NO_STACK = Site(label="no stack recorded")
BEFORE_RECORDING = Site(label="made before the recording")

_LIBRARY = re.compile(r"(?:site|dist)-packages[/\\]|[/\\]lib[/\\]python[0-9]|^<frozen ", re.IGNORECASE)
_TORCH = re.compile(r"(?:^|[/\\])torch[/\\]")
_PYTHON = re.compile(r"\.py$|^<(?!unknown|invalid)")
_AUTOGRAD_NODE = re.compile(r"torch::autograd::(?:generated::)?(\w+)::apply\(")
# By a traceback's innermost frame, as `file:function`. Only that one counts: a closure runs forward inside `step`.
_STAGES: dict[Stage, re.Pattern[str]] = {
    "optimizer": re.compile(r"/(?:torch|bitsandbytes)/optim/|/transformers/optimization\.py|/fused_adam\.py"),
    "loading": re.compile(
        r"/torch/nn/modules/module\.py:(?:.*convert|.*<lambda>)$|/torch/serialization\.py"
        r"|:(?:set_module_tensor_to_device|_load_state_dict_into_meta_model|caching_allocator_warmup)$"
    ),
}


def stage_of(file: str, function: str) -> Stage | None:
    """A stage at which the batch takes no memory, if this frame is in one."""
    where = f"{file}:{function}".replace("\\", "/")
    return next((stage for stage, pattern in _STAGES.items() if pattern.search(where)), None)


def is_library(file: str) -> bool:
    return _LIBRARY.search(file) is not None


def site_of(frames: list[object]) -> Site:
    """A snapshot lists frames innermost first, C++ among Python. Backward runs in a thread with no Python stack."""
    stack = [frame for frame in map(_read_frame, frames) if frame]
    python = [frame for frame in stack if _is_python(frame[0])]
    if not python:
        nodes = (node[1] for _, _, name in stack if (node := _AUTOGRAD_NODE.match(name)))
        return next((Site(label=f"backward pass, {node}") for node in nodes), NO_STACK)
    file, line, name = next((frame for frame in python if not _TORCH.search(frame[0])), python[0])
    # An optimizer's state is better named by its own line than by the caller's `step()` alone.
    file, line, name = next((frame for frame in python if re.search(r"torch[/\\]optim", frame[0])), (file, line, name))
    callers = (frame[:2] for frame in python if not is_library(frame[0]) and not _TORCH.search(frame[0]))
    caller_file, caller_line = next(callers, (file, line))
    if (caller_file, caller_line) == (file, line):
        return Site(label=name, file=file, line=line)
    return Site(label=name, file=file, line=line, caller_file=caller_file, caller_line=caller_line)


@lru_cache(maxsize=4096)
def _is_python(file: str) -> bool:
    return _PYTHON.search(file) is not None


def _read_frame(frame: object) -> tuple[str, int, str] | None:
    if not isinstance(frame, dict):
        return None
    file, line, name = frame.get("filename"), frame.get("line"), frame.get("name")
    if isinstance(file, str) and isinstance(line, int) and isinstance(name, str) and 0 <= line < 1 << 32:
        return file[-1000:], line, name[:200]
    return None
