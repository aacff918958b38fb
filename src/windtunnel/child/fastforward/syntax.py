"""The syntax of the code that is running, and what its names stand for now."""

import argparse
import ast
import contextlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Scope(NamedTuple):
    file: str
    names: dict[str, Any]

    @staticmethod
    def of(frame: FrameType) -> "Scope":
        code = frame.f_code
        is_copy = code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13)
        if is_copy and {"locals", "vars"} & set(code.co_names):
            # The script may hold that very copy, as in `config = locals()`. Even to read it would change it.
            return Scope(code.co_filename, dict(frame.f_globals))
        names = {**frame.f_globals, **frame.f_locals}
        if is_copy:
            frame.f_locals.clear()  # The frame holds it, and would keep the step's tensors alive.
        return Scope(code.co_filename, names)

    def value_of(self, node: ast.AST) -> Any:
        """Of a dotted name, or None. No property or other code of the script's runs."""
        if isinstance(node, ast.Name):
            return self.names.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self.value_of(node.value)) is not None:
            return inspect.getattr_static(owner, node.attr, None)
        return None

    def is_switched_off(self, test: ast.expr) -> bool:
        """By an option of the command line, which unlike a variable will not change."""
        match test:
            case ast.BoolOp(ast.And(), parts):
                return any(map(self.is_switched_off, parts))
            case ast.Compare(option, [ast.IsNot() | ast.Gt()], [ast.Constant(None | 0 as off)]):
                return self.is_switched_off(option) and self.value_of(option) == off
            case ast.Attribute(owner, name) if type(options := self.value_of(owner)) is argparse.Namespace:
                return isinstance(value := vars(options).get(name, True), int | float | str | None) and not value
        return False


def body_of(code: CodeType) -> list[ast.stmt]:
    """Empty where there is no source to read."""
    line = 0 if code.co_name == "<module>" else code.co_firstlineno
    return _bodies(code.co_filename).get((code.co_name, line), [])


def blocks_around(block: list[ast.stmt], line: int) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """From the outermost, each block and its statement that holds the line."""
    if holder := next((each for each in block if each.lineno <= line <= (each.end_lineno or 0)), None):
        yield block, holder
        for part in (holder, *getattr(holder, "handlers", ()), *getattr(holder, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                yield from blocks_around(getattr(part, name, []), line)


@cache
def _bodies(file: str) -> dict[tuple[str, int], list[ast.stmt]]:
    """By the name and first line of their code, which is that of the first decorator."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(Path(file).read_bytes())
        functions = (each for each in ast.walk(tree) if isinstance(each, FUNCTIONS))
        bodies = {
            (each.name, min([each.lineno, *(top.lineno for top in each.decorator_list)])): each.body
            for each in functions
        }
        return bodies | {("<module>", 0): tree.body}
    return {}
