"""Puts the guard in force in this Python process. The keeper has already done the kernel's part."""

import json
import os
import sys
import warnings
from functools import partial
from typing import Any

from ..boot.order import Order, in_scratch
from ..imports import when_imported
from ..patches import Function, wrap
from .journal import Journal
from .layer import Layer
from .native import redirect_native_code
from .overlay import SYSTEM_FOLDERS
from .redirect import Redirector
from .uploads import switch_off_uploads

# Compilers write these from other programs, and would store choices tuned on made-up timings.
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_REMOTE_CACHES = ("TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE", "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE")


def install_guard(order: Order) -> None:
    with open(in_scratch(order, "guard.json"), encoding="utf-8") as file:
        state = json.load(file)
    layer = Layer(order["layer"], [*SYSTEM_FOLDERS, *order["writable"], *state["overlaid"]])
    redirector = Redirector(layer)
    redirector.install()
    redirect_native_code(redirector)
    # Python's importer writes past `os`, and nothing else would stop it.
    sys.dont_write_bytecode |= not state["landlock"]
    _move_compiler_caches(order, layer)
    journal = Journal(in_scratch(order, "journal"))
    switch_off_uploads(journal, in_scratch(order, "mlflow"))
    when_imported("torch.hub", lambda hub: wrap(hub, "download_url_to_file", partial(_note_download, journal)))
    # We end the script before it can release its semaphores, which is no fault of its own.
    warnings.filterwarnings("ignore", "resource_tracker: There appear to be")


def _move_compiler_caches(order: Order, layer: Layer) -> None:
    os.environ.update({name: in_scratch(order, name.lower()) for name in _COMPILER_CACHES})
    os.environ.update(dict.fromkeys(_REMOTE_CACHES, "0"))
    # Under an overlay the extensions that are already built can be used, which saves minutes.
    if not layer.is_direct(os.path.realpath(os.path.expanduser(os.environ.get("TORCH_EXTENSIONS_DIR", "~/.cache")))):
        os.environ["TORCH_EXTENSIONS_DIR"] = in_scratch(order, "torch_extensions")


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
