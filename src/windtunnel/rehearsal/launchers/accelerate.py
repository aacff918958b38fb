"""An `accelerate launch` line. Accelerate itself reads it, since its options change with each release."""

import json
from pathlib import Path
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.launchers.options import Line
from windtunnel.rehearsal.options import OLDEST_TORCH
from windtunnel.runtime import Job, Limits, find_interpreter, run_child

_ANSWER_FILE_NAME = "answer.json"
_LIMITS = Limits(300, None)


def read_accelerate(words: list[str], gpus: int, variables: dict[str, str], python: Path | None) -> Line:
    """`gpus` is how many there are where neither the line nor its config file says."""
    interpreter = find_interpreter(python, oldest_torch=OLDEST_TORCH)
    settings = {"words": words, "gpus": gpus, "answer": _ANSWER_FILE_NAME}
    job, task = Job(None, "accelerate", ()), "distributed.accelerate_line"
    with run_child(job, interpreter, task, settings, limits=_LIMITS, output="none", environment=variables) as child:
        file = child.folder / _ANSWER_FILE_NAME
        answer: Any = json.loads(file.read_text()) if file.exists() else {"error": "it ended without an answer"}
    if "error" in answer:
        raise InputError(f"Accelerate, in {interpreter.path}, cannot use this line: {answer['error'].rstrip('.')}.")
    total, nodes = answer["gpus"], answer["nodes"]
    if nodes < 1 or total < 1 or total % nodes:
        raise InputError(
            f"The line, or its config file, spreads {total} processes over {nodes} machines. Even them out."
        )
    if gpus > 1 and total != gpus:
        raise InputError(
            f"Accelerate's line or config file starts {total} in all, not {gpus}. Leave out --gpus, "
            f"or add --multi_gpu --num_processes {gpus} to the line."
        )
    return Line(
        answer["words"], answer["is_module"], total // nodes, nodes, answer["is_distributed"], answer["variables"]
    )
