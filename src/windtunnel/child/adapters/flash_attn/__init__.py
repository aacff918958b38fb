"""flash-attn (written to the interface of 2.8), which can seldom be installed on a machine without a GPU.

Where it is installed, its attention functions are replaced. Where it is not, a stand-in is supplied only to a script
that cannot do without it: one that falls back by itself may well have to on the rented machine too.
"""

import ast
import importlib
import linecache
import re
import sys
import tempfile
import traceback
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ....core.trace.notes import Simplification
from ...frames import is_users
from ...gpu.gpu import VirtualGpu
from ...patches import Function, provide, replace, wrap
from . import padding
from .interface import Interface

_VERSION = "2.8.3"
_REPLACED = ("flash_attn.flash_attn_interface", "flash_attn_2_cuda")
_SUPPLIED = ("flash_attn", "flash_attn.bert_padding")
_CHOOSES_ATTENTION = ("_check_and_enable_flash_attn_2", "_check_and_adjust_attn_implementation")


def install(gpu: VirtualGpu) -> None:
    sys.meta_path.insert(0, _Importer(gpu, _REPLACED))
    sys.meta_path.append(_Importer(gpu, _SUPPLIED))


def supply_to_transformers(gpu: VirtualGpu, modeling: ModuleType) -> None:
    """For `attn_implementation="flash_attention_2"`."""
    enable, adjust = _CHOOSES_ATTENTION
    if (method := vars(modeling.PreTrainedModel).get(enable)) is not None:  # A class method, in transformers 4.
        replace(modeling.PreTrainedModel, enable, classmethod(partial(_choose, gpu, method.__func__, is_asked=True)))
    if method is None or hasattr(modeling.PreTrainedModel, adjust):
        wrap(modeling, f"PreTrainedModel.{adjust}", partial(_choose, gpu), required=False)


def _choose(gpu: VirtualGpu, original: Function, /, *args: Any, is_asked: bool = False, **options: Any) -> Any:
    names = [each for each in (*args, *options.values()) if isinstance(each, str)]
    if (is_asked or any(name.endswith("flash_attention_2") for name in names)) and find_spec("flash_attn") is None:
        _supply(gpu)
    return original(*args, **options)


def _supply(gpu: VirtualGpu) -> None:
    """Make it look installed from now on. transformers reads its metadata, and remembers the answer."""
    gpu.note(Simplification("flash-attn-assumed"))
    folder = Path(tempfile.mkdtemp(), f"flash_attn-{_VERSION}.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {_VERSION}\n")
    (folder / "top_level.txt").write_text("flash_attn\n")
    sys.path.append(str(folder.parent))
    package = importlib.import_module("flash_attn")
    for name, value in vars(sys.modules["transformers.utils.import_utils"]).copy().items():
        if ("flash_attn" in name or "distribution_mapping" in name) and hasattr(value, "cache_clear"):
            value.cache_clear()
        elif name == "PACKAGE_DISTRIBUTION_MAPPING":
            value["flash_attn"] = ["flash_attn"]
    # transformers 4 imports these as it is imported itself, if it finds the package then.
    users = importlib.import_module("transformers.modeling_flash_attention_utils")
    if not hasattr(users, "_lazy_imports"):
        provide(users, **_functions_of(padding) | _functions_of(package), _flash_supports_window_size=True)
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers.models.") and "is_flash_attn_2_available" in vars(module):
                provide(module, _flash_attention_forward=users._flash_attention_forward)


def _functions_of(owner: object) -> dict[str, Any]:
    return {
        name: getattr(owner, name)
        for name in dir(owner)
        if name.startswith(("flash_attn_", "index_")) or "pad_" in name
    }


class _Importer:
    def __init__(self, gpu: VirtualGpu, names: tuple[str, ...]) -> None:
        self._gpu, self._names = gpu, names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or (name == "flash_attn" and not _is_needed()):
            return None
        if name == "flash_attn_2_cuda" and "flash_attn" not in sys.modules:
            return None
        return ModuleSpec(name, self, is_package=name == "flash_attn")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "flash_attn_2_cuda":
            vars(module)["__getattr__"] = self._refuse
            return
        is_padding = module.__name__.endswith("padding")
        vars(module).update(_functions_of(padding if is_padding else Interface(self._gpu)), __version__=_VERSION)
        if module.__name__ == "flash_attn":
            self._gpu.note(Simplification("flash-attn-assumed"))

    def _refuse(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **options: self._gpu.give_up(f"It calls flash-attn's native `{name}` directly.")


def _is_needed() -> bool:
    """Whether `_supply` asks for it, or the user's own code imports it and would not catch the error."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    frames = [each for each in frames if "importlib" not in each.f_code.co_filename]
    frames = frames[next((n for n, each in enumerate(frames) if each.f_code.co_name != "find_spec"), 0) :]
    if frames[0].f_code is _supply.__code__:
        return True
    users = [each for each in frames if is_users(each.f_code.co_filename)]
    if not users or users[0] is not frames[0]:
        return False
    innermost, *outer = map(_statements_around, users)
    is_import = any(isinstance(node, ast.Import | ast.ImportFrom) for node in innermost)
    return is_import and not any(_catches_import_error(node) for nodes in (innermost, *outer) for node in nodes)


def _statements_around(frame: FrameType) -> list[ast.stmt]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename))))
    spans = (
        (node, node.body[-1] if isinstance(node, ast.Try) else node) for node in nodes if isinstance(node, ast.stmt)
    )
    return [node for node, last in spans if node.lineno <= frame.f_lineno <= (last.end_lineno or 0)]


def _catches_import_error(node: ast.stmt) -> bool:
    caught = (ast.unparse(each.type) if each.type else "Exception" for each in getattr(node, "handlers", []))
    suppressed = (ast.unparse(each) for each in getattr(node, "items", []) if "suppress" in ast.unparse(each))
    return any(
        re.search(r"ImportError|ModuleNotFoundError|\b(Base)?Exception", each) for each in (*caught, *suppressed)
    )
