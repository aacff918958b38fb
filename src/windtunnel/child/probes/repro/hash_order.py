"""The order of a set, which follows the hashes of strings, new in each process, or the addresses of objects.

Nothing in Python reports that a set is being iterated. So as the user's files are compiled, whatever a loop or a
function such as `list` is about to consume is first passed through `_consume`, which hands it on unchanged.
"""

import ast
import builtins
import contextlib
import enum
import io
import itertools
import numbers
import os
import runpy
import sys
import weakref
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, TypeGuard

from ...imports import when_imported
from ...patches import Function, provide, replace, wrap
from .probe import Place, Probe, direct_place, is_script, user_place

_CONSUME, _HASH = "__windtunnel_consume__", "__windtunnel_hash__"
_CONSUMERS = {
    *("list", "tuple", "iter", "enumerate", "zip", "map", "filter", "sum", "deque", "Counter", "chain", "product"),
    *("join", "extend", "fromkeys", "fromiter", "combinations", "permutations", "tqdm", "ModuleList", "ParameterList"),
}
_CONSUMERS_WITH_TIES = {"sorted", "min", "max"}
# These compile a function's bytecode themselves, and would not know our names.
_COMPILERS = (b"numba", b"triton", b"taichi")
_SMALL_SET = 16  # Such a set may well start alike under two hash seeds, so the parent picks one where it does not.


def watch_hash_order(probe: Probe) -> None:
    if not probe.settings["hash_seed_is_fixed"]:
        os.environ.pop("PYTHONHASHSEED", None)  # We set it for this process, and the script should not find it there.
    if probe.settings["fingerprints"]:
        provide(builtins, **{_CONSUME: partial(_consume, probe, set()), _HASH: partial(_hash, probe)})
        wrap(SourceFileLoader, "get_code", lambda load, loader, name: _compile(loader.path) or load(loader, name))
        _compile_main_script()
        wrap(runpy, "_get_code_from_file", _load_for_worker)
    if probe.is_pinned("addresses"):
        _hash_objects_by_serial_number()


def _compile(path: str) -> CodeType | None:
    if not is_script(path) or path.endswith(".pyc"):
        return None
    with io.FileIO(path) as file:
        source = file.readall()
    if any(compiler in source for compiler in _COMPILERS):
        return None
    path = os.path.abspath(path)  # The script may change directory, and the parent must find the file.
    tree = _Watcher().visit(compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True))
    code: CodeType = compile(tree, path, "exec", dont_inherit=True)
    return code


def _compile_main_script() -> None:
    """Python compiles its script in C, unless a path hook claims the file. Then it calls runpy, as for a zip file."""
    path = os.path.abspath(sys.argv[0])

    def claim(entry: str) -> Any:
        if os.path.abspath(entry) != path:
            raise ImportError
        sys.path_hooks.remove(claim)
        with contextlib.suppress(SyntaxError, ValueError):  # Python is to report these itself.
            if code := _compile(path):
                wrap(runpy, "_run_module_as_main", partial(run, code))
                return code
        raise ImportError

    def run(code: CodeType, *_: object) -> None:
        sys.path_importer_cache.pop(sys.path[0], None)
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(path))]
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(code, main)

    if os.path.isfile(path):
        sys.path_hooks.insert(0, claim)


def _load_for_worker(original: Function, *args: Any) -> Any:
    """A spawned worker loads the script through this. Some Pythons return the file's name with its code."""
    loaded = original(*args)
    code = loaded[0] if isinstance(loaded, tuple) else loaded
    code = _compile(code.co_filename) or code
    return (code, *loaded[1:]) if isinstance(loaded, tuple) else code


class _Watcher(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, (ast.For, ast.comprehension)):
            node.iter = _watched(node.iter)
        elif _unpacks(node):
            node.value = _watched(node.value)
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if name in _CONSUMERS or (name in _CONSUMERS_WITH_TIES and any(k.arg == "key" for k in node.keywords)):
                node.args = [value if isinstance(value, ast.Starred) else _watched(value) for value in node.args]
            elif name == "hash" and isinstance(node.func, ast.Name):
                node.args, node.func = [node.func, *node.args], ast.copy_location(ast.Name(_HASH, ast.Load()), node)
        return node


def _unpacks(node: ast.AST) -> TypeGuard[ast.Assign | ast.Starred | ast.YieldFrom]:
    if isinstance(node, ast.Assign):
        return all(isinstance(target, (ast.Tuple, ast.List)) for target in node.targets)
    return isinstance(node, ast.YieldFrom) or (isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load))


def _watched(value: ast.expr) -> ast.expr:
    function = ast.copy_location(ast.Name(_CONSUME, ast.Load()), value)
    return ast.copy_location(ast.Call(function, [value], []), value)


def _consume(probe: Probe, noted: set[Place], values: Any) -> Any:
    if not isinstance(values, (set, frozenset)) or len(values) < 2:
        return values
    what = next(filter(None, map(_what_sets_the_hash, itertools.islice(values, 32))), None)
    if what is None:
        return values
    place = user_place()
    if place not in noted and len(values) <= _SMALL_SET and all(type(value) is str for value in values):
        noted.add(place)
        probe.note("small-set", order=list(values))
    return list(values)[::-1] if probe.meet(what, place) == "spared" else values


def _hash(probe: Probe, function: Function, *args: Any, **options: Any) -> Any:
    result = function(*args, **options)
    what = _what_sets_the_hash(args[0]) if function is hash else None
    return ~result if what and probe.meet(what, user_place()) == "spared" else result


def _what_sets_the_hash(value: object) -> str | None:
    if isinstance(value, (tuple, frozenset)):
        return next(filter(None, map(_what_sets_the_hash, value)), None)
    if value is None or isinstance(value, numbers.Number):
        return None
    is_text = isinstance(value, (str, bytes, os.PathLike, enum.Enum)) or hasattr(value, "__dataclass_fields__")
    return "strings" if is_text else "addresses"


def _hash_objects_by_serial_number() -> None:
    """For tensors, modules and the user's own classes: the first object to be hashed is 0, the next 1."""
    serials: dict[int, int] = {}
    counter = itertools.count()

    def by_serial(instance: object) -> int:
        if id(instance) not in serials:
            weakref.finalize(instance, serials.pop, id(instance), None)
            serials[id(instance)] = next(counter)
        return serials[id(instance)]

    def build_class(original: Function, *args: Any, **options: Any) -> Any:
        made = original(*args, **options)
        if direct_place() and getattr(made, "__hash__", None) is object.__hash__ and made.__weakrefoffset__:
            replace(made, "__hash__", by_serial)
        return made

    def patch_torch(torch: ModuleType) -> None:
        for name in ("Tensor", "nn.Module"):
            replace(torch, f"{name}.__hash__", by_serial)

    wrap(builtins, "__build_class__", build_class)
    when_imported("torch", patch_torch)
