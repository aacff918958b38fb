"""Puts the sandbox in force in this Python process. The supervisor has already done the kernel's part."""

import json
import os
import sys
import warnings
from functools import partial
from typing import Any

from ..imports import when_imported
from ..patches import Function, wrap
from .confine import SandboxConfig
from .journal import Journal
from .layer import Layer
from .native import redirect_native_code
from .overlay import SYSTEM_FOLDERS, is_under
from .redirect import Redirector
from .uploads import switch_off_uploads

# Compilers write these from other programs, and would store choices tuned on made-up timings.
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_REMOTE_CACHES = ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE")


_writable: list[str] = []


def is_really_written(path: str) -> bool:
    """Whether a write to this resolved path outlasts the rehearsal, or lies in its scratch folder."""
    return is_under(path, _writable)


def install_sandbox(config: SandboxConfig) -> None:
    _writable.extend(config["writable"])
    with open(os.path.join(config["scratch"], "guard.json"), encoding="utf-8") as file:
        state = json.load(file)
    layer = Layer(config["layer"], [*SYSTEM_FOLDERS, *config["writable"], *state["overlaid"]])
    redirector = Redirector(layer)
    redirector.install()
    redirect_native_code(redirector)
    # Python's importer writes past `os`, and nothing else would stop it.
    sys.dont_write_bytecode |= not state["landlock"]
    _move_compiler_caches(config, layer)
    journal = Journal(os.path.join(config["scratch"], "journal"))
    switch_off_uploads(journal, os.path.join(config["scratch"], "mlflow"))
    when_imported("torch.hub", lambda hub: wrap(hub, "download_url_to_file", partial(_note_download, journal)))
    # We end the script before it can release its semaphores, which is no fault of its own.
    warnings.filterwarnings("ignore", "resource_tracker: There appear to be")


def _move_compiler_caches(config: SandboxConfig, layer: Layer) -> None:
    os.environ.update({name: os.path.join(config["scratch"], name.lower()) for name in _COMPILER_CACHES})
    os.environ.update(dict.fromkeys(_REMOTE_CACHES, "0"))
    # Under an overlay the extensions that are already built can be used, which saves minutes.
    if not layer.is_direct(os.path.realpath(os.path.expanduser(os.environ.get("TORCH_EXTENSIONS_DIR", "~/.cache")))):
        os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(config["scratch"], "torch_extensions")


def _note_download(journal: Journal, original: Function, url: str, dst: str, *args: Any, **options: Any) -> None:
    """Tell the parent of a download to torch's cache. torch takes a cut connection for the end, so count the bytes."""
    hub = sys.modules["torch.hub"]
    open_url, lengths = hub.urlopen, []

    def open_and_measure(*request: Any, **settings: Any) -> Any:
        response = open_url(*request, **settings)
        lengths.append(response.headers.get("Content-Length"))
        return response

    vars(hub)["urlopen"] = open_and_measure
    try:
        original(url, dst, *args, **options)
    finally:
        vars(hub)["urlopen"] = open_url
    path = os.path.realpath(os.path.expanduser(dst))
    status = os.stat(path)
    if path.startswith(os.path.realpath(hub.get_dir()) + "/") and lengths[-1:] == [str(status.st_size)]:
        journal.note(download=path, size_bytes=status.st_size, modified_ns=status.st_mtime_ns)
