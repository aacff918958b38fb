"""Finding a model's config: in a file, a folder, timm or the Hugging Face Hub."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.rehearsal.plan.configs import parse_config, read_local
from windtunnel.rehearsal.plan.model import Model
from windtunnel.runtime import Interpreter
from windtunnel.runtime.interpreter import QueryError, query

_PROBE = Path(__file__).parents[2] / "child" / "probes" / "model_lookup.py"
_MAX_SECONDS = 180
"""Above the probe's own limit on the Hub, for an import that hangs."""
_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]+?)(?:/(?:tree|blob|raw|resolve)/main\b.*|[?#].*)?"
)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_INSTEAD = "Or save a copy of the model's config.json and name that file: plan needs nothing else."
_PROBLEMS = {
    "gated": f"{{name}} is gated. Accept its terms at https://huggingface.co/{{name}}, then {_LOG_IN}. {_INSTEAD}",
    "missing": "There is no model {name}: no such file or folder, and nothing of that name {places}. "
    f"Check the spelling. For a private model, {_LOG_IN}.",
    "refused": "The Hub, or a proxy before it, refused access to {name} ({detail}). If the model is gated, accept its "
    f"terms at https://huggingface.co/{{name}}. Then {_LOG_IN}, with a token that may read it. {_INSTEAD}",
    "busy": f"The Hub would not answer for {{name}} just now ({{detail}}). Try again later. {_INSTEAD}",
    "offline": f"{{name}} is not in the Hub's cache, and HF_HUB_OFFLINE forbids fetching it. Unset that. {_INSTEAD}",
    "unreachable": f"Cannot reach the Hugging Face Hub to look up {{name}} ({{detail}}). Check the network. {_INSTEAD}",
    "no-config": "{name} has no config.json, so it is not a transformers or timm model. "
    "For an adapter or a GGUF file, name its base model. For anything else, write a script and use `windtunnel run`.",
    "timm-tag": "timm has no weights by the name {name}: {detail}",
}


def find_model(name: str, interpreter: Interpreter) -> tuple[Model, set[str]]:
    """The model, and which of the libraries that a plan may need are installed."""
    name = name.strip()
    path = Path(os.path.expanduser(name))
    if not name:
        raise InputError("Name a model: a Hub id, a folder, a config.json or a timm name.")
    address = _HUB_ADDRESS.fullmatch(name)
    if os.path.exists(path) or name.startswith(("/", ".", "~")) or (name.lower().endswith(".json") and not address):
        return read_local(name, path), set(_ask(interpreter)["libraries"])
    hub_id = (address[1] if address else name).removeprefix("hf-hub:").rstrip("/")
    answer = _ask(interpreter, hub_id)
    libraries = set(answer["libraries"])
    if answer.get("problem") == "no-client":
        require(["transformers" if "/" in hub_id else "timm"], libraries, interpreter)
    if problem := answer.get("problem"):
        in_timm = " or in timm" if "timm" in libraries else " (timm, which has names of its own, is not installed)"
        places = "on the Hugging Face Hub" + ("" if "/" in hub_id else in_timm)
        raise InputError(_PROBLEMS[problem].format(name=hub_id[:200], detail=answer.get("detail"), places=places))
    config = parse_config(answer["config"], f"The config.json of {hub_id}")
    is_timms_on_hub = "model_type" not in config and not answer.get("in_timm")
    return Model(hub_id, "hf-hub:" * is_timms_on_hub + hub_id, config, answer["has_weights"]), libraries


def require(needed: Iterable[str], installed: set[str], interpreter: Interpreter) -> None:
    if missing := [name for name in needed if name not in installed]:
        raise InputError(
            f"This plan needs {' and '.join(missing)}, which {interpreter.path} lacks. Run "
            f"`{shlex.quote(str(interpreter.path))} -m pip install {' '.join(missing)}`, "
            "or name another environment with --python."
        )


def _ask(interpreter: Interpreter, *names: str) -> dict[str, Any]:
    try:
        words, variables = [str(_PROBE), *names], {"HF_HUB_DISABLE_TELEMETRY": "1"}
        answer: dict[str, Any] = query(interpreter.path, words, variables=variables, seconds=_MAX_SECONDS)
    except QueryError as error:
        raise InputError(
            f"{interpreter.path} could not look the model up: {error}. "
            "Mend that environment first, or name the model's config.json."
        ) from None
    return answer
