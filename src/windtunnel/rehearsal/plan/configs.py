"""Reading a model's config, as text or from a file or folder."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from windtunnel.core.errors import InputError
from windtunnel.core.units.text import read_text
from windtunnel.rehearsal.plan.model import Model

_MAX_BYTES = 8 << 20
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx")


def read_local(name: str, path: Path) -> Model:
    file = _file_in(name, path) if os.path.isdir(path) else path
    if file.suffix == ".py":
        raise InputError(f"{name} is a script, and plan takes a model. Use `windtunnel run {shlex.quote(name)}`.")
    if file.suffix in _WEIGHT_SUFFIXES:
        raise InputError(f"{name} holds weights, and plan takes a config. Name the model's config.json or its Hub id.")
    config = parse_config(read_text(file, _MAX_BYTES), str(file))
    if "model_type" not in config:
        return Model(name, str(config["architecture"]), config, has_weights=False)
    folder = file.absolute().parent if file.name == "config.json" else None
    has_weights = folder is not None and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    if not _is_plain_json(file):
        return Model(name, str(file), config, has_weights=False, is_config_embedded=True)
    return Model(name, str(folder or file.absolute()), config, has_weights)


def parse_config(text: str, what: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("<"):
            raise InputError(f"{what} is a web page. On the Hub, save a file by its `raw` link.") from None
        raise InputError(f"{what} is not JSON: {error}. Give plan a model's config.json.") from None
    if isinstance(config, dict) and "peft_type" in config:
        raise InputError(f"{what} describes an adapter. Plan its base model: `{_command_for_adapter(config)}`.")
    if not isinstance(config, dict) or not isinstance(config.get("model_type", config.get("architecture")), str):
        raise InputError(
            f"{what} names no model_type, so it is not the config of a transformers or timm model. "
            "For any other, write a script and use `windtunnel run`."
        )
    return config


def _file_in(name: str, folder: Path) -> Path:
    for file in (folder / "config.json", folder / "adapter_config.json"):
        if os.path.exists(file):
            return file
    raise InputError(f"The folder {name} has no config.json. Name the folder that `save_pretrained` wrote.")


def _command_for_adapter(config: dict[str, Any]) -> str:
    base, rank, targets = (config.get(key) for key in ("base_model_name_or_path", "r", "target_modules"))
    words = ["windtunnel", "plan", str(base or "MODEL"), "--lora"]
    words += ["--lora-rank", str(rank)] if type(rank) is int else []
    words += ["--lora-targets", ",".join(map(str, targets))] if isinstance(targets, list) and targets else []
    return shlex.join(words)


def _is_plain_json(file: Path) -> bool:
    try:
        return file.is_file() and bool(json.loads(file.read_text("utf-8")))
    except ValueError:
        return False
