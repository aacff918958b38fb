"""Libraries that open files in native code, past Python's functions. Each is handed the diverted name."""

import os
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from ..imports import when_imported
from ..patches import Function, wrap
from .redirect import Redirector, Use


class _Opener(NamedTuple):
    function: str
    position: int
    keyword: str
    use: Use | None
    """None where the next argument, `mode`, tells."""


_OPENERS = {
    "torch.serialization": [_Opener("_open_zipfile_writer", 0, "name_or_buffer", "replace")],
    "torch": [_Opener("UntypedStorage.from_file", 0, "filename", "read")],
    "torch.jit._script": [_Opener("RecursiveScriptModule.save", 1, "f", "replace")],
    "torch.jit._serialization": [_Opener("load", 0, "f", "read")],
    "safetensors": [_Opener("serialize_file", 1, "filename", "replace"), _Opener("safe_open", 0, "filename", "read")],
    "tokenizers": [_Opener("Tokenizer.from_file", 0, "path", "read")],
    "transformers.tokenization_utils_base": [
        _Opener("PreTrainedTokenizerBase.save_pretrained", 1, "save_directory", "change")
    ],
    "sqlite3.dbapi2": [_Opener("connect", 0, "database", "change")],
    "pyarrow": [_Opener("OSFile", 0, "path", None), _Opener("memory_map", 0, "path", None)],
    "pyarrow.ipc": [
        _Opener("RecordBatchFileWriter.__init__", 1, "sink", "replace"),
        _Opener("RecordBatchStreamWriter.__init__", 1, "sink", "replace"),
        _Opener("RecordBatchFileReader.__init__", 1, "source", "read"),
        _Opener("RecordBatchStreamReader.__init__", 1, "source", "read"),
    ],
    "pyarrow.parquet.core": [
        _Opener("ParquetWriter.__init__", 1, "where", "replace"),
        _Opener("ParquetFile.__init__", 1, "source", "read"),
        _Opener("read_table", 0, "source", "read"),
    ],
    "pyarrow.feather": [_Opener("write_feather", 1, "dest", "replace"), _Opener("read_table", 0, "source", "read")],
    "pyarrow.csv": [_Opener("write_csv", 1, "output_file", "replace"), _Opener("read_csv", 0, "input_file", "read")],
    "h5py": [_Opener("File.__init__", 1, "name", None)],
    "cv2": [_Opener("imwrite", 0, "filename", "replace"), _Opener("imread", 0, "filename", "read")],
    "subprocess": [_Opener("Popen.__init__", 9, "cwd", "read")],
}


def redirect_native_code(redirector: Redirector) -> None:
    def patch(openers: list[_Opener], module: ModuleType) -> None:
        for opener in openers:
            wrap(module, opener.function, partial(_call, redirector, opener), required=False)

    for name, openers in _OPENERS.items():
        when_imported(name, partial(patch, openers))


def _call(redirector: Redirector, opener: _Opener, original: Function, /, *args: Any, **options: Any) -> Any:
    use = opener.use or _use_of_mode(options.get("mode", (*args[opener.position + 1 :], "r")[0]))
    arguments = list(args)
    if len(args) > opener.position:
        arguments[opener.position] = _divert(redirector, args[opener.position], use)
    elif opener.keyword in options:
        options[opener.keyword] = _divert(redirector, options[opener.keyword], use)
    return original(*arguments, **options)


def _use_of_mode(mode: str | None) -> Use:
    return "read" if mode in (None, "r", "rb") else "replace" if mode in ("w", "wb") else "change"


def _divert(redirector: Redirector, name: Any, use: Use) -> Any:
    text = os.fsdecode(name) if isinstance(name, (str, os.PathLike)) else ""
    if text.startswith("file:") and "memory" not in text:  # SQLite's form, with options after a question mark.
        path, mark, query = text.removeprefix("file:").partition("?")
        return f"file:{redirector.divert(path, 'read' if 'mode=ro' in query else use)}{mark}{query}"
    return name if text.startswith((":memory:", "file:")) or "://" in text else redirector.divert(name, use)
