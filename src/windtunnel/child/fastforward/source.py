"""What the user's source says is still to come: evaluation, saving and later stages."""

import argparse
import ast
import contextlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

import torch

from ...core.trace.notes import LaterPart, StageKind
from ...core.trace.shared import Frame
from ..frames import is_ours, is_users, users_sources
from ..gpu.memory import is_on_device

# Where the user's own source speaks of evaluating or saving.

_MENTION = re.compile(
    r"(?P<evaluation>\.eval\(\)|\.train\(False\)|\.evaluate\(|\.validate\()"
    r"|(?P<saving>torch\.save\(|\bsave_(?:pretrained|file|model|checkpoint|state)\()"
)


def find_mentions(passed: set[tuple[str, int]]) -> dict[LaterPart, Frame]:
    """The first line for each that is not among `passed`, the script's own before those of its modules."""
    found: dict[LaterPart, Frame] = {}
    for file, lines in users_sources():
        for number, line in enumerate(lines, 1):
            if (match := _MENTION.search(line.partition("#")[0])) and (file, number) not in passed:
                found.setdefault("evaluation" if match["evaluation"] else "saving", Frame(file, number, "", True, None))
    return found


# The syntax of the code that is running, and what its names stand for now.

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


# The parts of the user's source that can still run, seen from the end of a step.

When = Literal["every-step", "now-and-then", "afterwards"]
"""The first two lie in loops that are under way."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CALLBACK = re.compile(r"on_\w*(epoch|step|batch)\w*|finetune_function")
_MAX_CALL_DEPTH = 4


class Upcoming(NamedTuple):
    node: ast.AST
    scope: Scope
    when: When
    line: tuple[str, int]
    """Its own, or that of the call that leads to it."""


class Lookahead:
    """Follows the user's functions on the stack, those of theirs that these call, and their callbacks."""

    def __init__(self) -> None:
        self._seen: set[tuple[ast.AST, When]] = set()
        self._running: dict[CodeType, Scope] = {}

    def nodes(self) -> Iterator[Upcoming]:
        is_in_step = True  # The innermost loop, be it a library's, is taken for the one over steps.
        for frame in _frames():
            code = frame.f_code
            if is_in_step or is_users(code.co_filename):
                blocks = list(blocks_around(body_of(code), frame.f_lineno or 0))
                loops = [each for _, each in blocks if isinstance(each, ast.For | ast.While) and not _is_retry(each)]
                if is_users(code.co_filename):
                    scope = self._running.setdefault(code, Scope.of(frame))
                    if is_in_step:
                        yield from self._walk(loops[-1:] or body_of(code), scope, "every-step")
                    if loops or not is_in_step:
                        yield from self._walk(loops[:1], scope, "now-and-then")
                        yield from self._walk(_following(blocks, loops[0] if loops else None), scope, "afterwards")
                is_in_step &= not loops
        for function in _callbacks(list(self._running.values())):
            scope = Scope(function.__code__.co_filename, function.__globals__)
            yield from self._walk(body_of(function.__code__), scope, "now-and-then")

    def _walk(
        self, nodes: Iterable[ast.AST], scope: Scope, when: When, calls: tuple[tuple[str, int], ...] = ()
    ) -> Iterator[Upcoming]:
        for node in nodes:
            is_known = (node, when) in self._seen or (when == "now-and-then" and (node, "every-step") in self._seen)
            if is_known or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                continue
            self._seen.add((node, when))
            lines = (*calls, (scope.file, getattr(node, "lineno", 0)))
            yield Upcoming(node, scope, when, lines[0])
            if isinstance(node, ast.If):
                branches = node.orelse if scope.is_switched_off(node.test) else ast.iter_child_nodes(node)
                yield from self._walk(branches, scope, "now-and-then" if when == "every-step" else when, calls)
                continue
            yield from self._walk(ast.iter_child_nodes(node), scope, when, calls)
            if isinstance(node, ast.Call) and len(calls) < _MAX_CALL_DEPTH and (called := users_function(node, scope)):
                yield from self._walk(body_of(called.__code__), self._enter(called, node, scope), when, lines)

    def _enter(self, function: FunctionType, call: ast.Call, caller: Scope) -> Scope:
        """Of its arguments, only `self` and the command line's options are followed."""
        options = {name: each for name, each in caller.names.items() if type(each) is argparse.Namespace}
        owner = caller.value_of(call.func.value) if isinstance(call.func, ast.Attribute) else None
        scope = Scope(function.__code__.co_filename, {**function.__globals__, **options, "self": owner})
        return self._running.get(function.__code__, scope)


def users_function(call: ast.Call, scope: Scope) -> FunctionType | None:
    """The user's own function or constructor that it calls."""
    target = scope.value_of(call.func)
    function = inspect.getattr_static(target, "__init__", None) if isinstance(target, type) else target
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    return function if type(function) is FunctionType and is_users(function.__code__.co_filename) else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame.f_code.co_filename) and not frame.f_code.co_filename.startswith(_TORCH):
            yield frame
        frame = frame.f_back


def _following(blocks: list[tuple[list[ast.stmt], ast.stmt]], loop: ast.stmt | None) -> Iterator[ast.stmt]:
    """What runs once the loop is over, or else the current statement."""
    for block, holder in reversed(blocks):
        if loop is None or holder.lineno <= loop.lineno:
            for statement in block[block.index(holder) :]:
                if statement is not holder:
                    yield statement
                if isinstance(statement, ast.Return):
                    return


def _is_retry(loop: ast.For | ast.While) -> bool:
    """It ends once its body has gone through, as a search for a batch that fits does."""
    last = loop.body[-1]
    ends = [*last.body[-1:], *last.orelse[-1:]] if isinstance(last, ast.Try) else [last]
    return any(isinstance(each, ast.Break | ast.Return) for each in ends)


def _callbacks(scopes: list[Scope]) -> Iterator[FunctionType]:
    classes = {id(each): each for scope in scopes for each in scope.names.values() if issubclass(type(each), type)}
    for name, method in (item for each in classes.values() for item in vars(each).items()):
        if type(method) is FunctionType and _CALLBACK.fullmatch(name) and is_users(method.__code__.co_filename):
            yield method


# Where the source begins another stage of the job, which steady steps say nothing about.

# For calls that cannot be looked up, or whose code is a library's.
_MAKES_AN_OPTIMIZER = re.compile(r"(.*\.)?(optim\.[A-Z]\w*|(create|build|make|get)_optimizer(_v2)?|add_param_group)")
_RUNS_A_TRAINER = re.compile(r".*[tT]rainer\w*(\(.*\))?\.(train|fit)")
_MAKES_A_MODEL = re.compile(r".*(Model|Pipeline)\w*\.from_(pretrained|config)|(.*\.)?create_model")
_MIN_KEPT_ELEMENTS = 1 << 16


def find_stages(modules: list[torch.nn.Module], *, is_training: bool) -> dict[StageKind, Frame]:
    """What the script seems to do later, and at which line. Call it at the end of a step."""
    ahead = list(Lookahead().nodes())
    later = [each for each in ahead if each.when != "every-step"]
    # A GAN freezes and thaws its networks within each step.
    toggles = any(_unfreezes(each) for each in ahead if each.when == "every-step")
    thaws = not toggles and any(map(_unfreezes, later)) and _has_frozen_weights(modules)
    emptied = {_emptied(each.node) for each in ahead if each.when != "afterwards"}
    rules: dict[StageKind, Callable[[Upcoming], bool]] = {
        "unfreezing": lambda each: thaws and _unfreezes(each),
        "training": _trains_anew,
        "another-model": lambda each: not is_training and _makes_a_model(each),
        "kept-tensor": lambda each: _keeper(each) not in {None, *emptied},
    }
    found = {kind: next(filter(holds, later), None) for kind, holds in rules.items()}
    return {kind: Frame(*each.line, "", True, None) for kind, each in found.items() if each}


def _trains_anew(ahead: Upcoming) -> bool:
    call, scope = ahead.node, ahead.scope
    if not isinstance(call, ast.Call):
        return False
    if isinstance(target := scope.value_of(call.func), type):
        return issubclass(target, torch.optim.Optimizer)
    if target is torch.nn.Module.train:  # A trainer may be a module, and this only sets its mode.
        return False
    name = ast.unparse(call.func)
    is_backward = ahead.when == "afterwards" and name.endswith(".backward")
    begins = is_backward or _MAKES_AN_OPTIMIZER.fullmatch(name) or _RUNS_A_TRAINER.fullmatch(name)
    return bool(begins) and not users_function(call, scope)


def _makes_a_model(ahead: Upcoming) -> bool:
    if not isinstance(call := ahead.node, ast.Call):
        return False
    if isinstance(target := ahead.scope.value_of(call.func), type):
        return issubclass(target, torch.nn.Module) and bool(users_function(call, ahead.scope))
    return bool(_MAKES_A_MODEL.fullmatch(ast.unparse(call.func)))


def _unfreezes(ahead: Upcoming) -> bool:
    """Weights, and not the input of a gradient penalty."""
    match ahead.node:
        case ast.For(iter=weights) as loop if "parameters" in ast.unparse(weights):
            return any(map(_asks_for_gradients, ast.walk(loop)))
        case ast.Call(ast.Attribute(owner, name)) as call:
            if name.startswith("unfreeze"):
                return not users_function(call, ahead.scope)
            return _asks_for_gradients(call) and isinstance(ahead.scope.value_of(owner), torch.nn.Module)
    return False


def _has_frozen_weights(modules: list[torch.nn.Module]) -> bool:
    weights = (each for module in modules for each in vars(module).get("_parameters", {}).values())
    return any(is_on_device(each) and not each.requires_grad for each in weights)


def _asks_for_gradients(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Attribute(attr="requires_grad")], value):
            values = [value]
        case ast.Call(ast.Attribute(attr="requires_grad_"), values, keywords):
            values = [*values, *(each.value for each in keywords)]
        case _:
            return False
    return not any(isinstance(each, ast.Constant) and not each.value for each in values)


def _keeper(ahead: Upcoming) -> str | None:
    """The list or dictionary to which it adds a large tensor on the device."""
    match ahead.node:
        case ast.Call(ast.Attribute(owner, "append"), [value]):
            grows = type(ahead.scope.value_of(owner)) is list
        case ast.Assign([ast.Subscript(owner, key)], value):
            grows = type(ahead.scope.value_of(owner)) is dict and not isinstance(key, ast.Constant)
        case _:
            return None
    return ast.unparse(owner) if grows and ahead.when == "now-and-then" and _is_large(value, ahead.scope) else None


def _is_large(node: ast.AST, scope: Scope) -> bool:
    match node:
        case ast.Call(ast.Attribute(tensor, "detach" | "clone" | "float" | "half")):
            return _is_large(tensor, scope)
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(_, parts):
            return any(_is_large(each, scope) for each in parts)
    return is_on_device(value := scope.value_of(node)) and value.numel() >= _MIN_KEPT_ELEMENTS


def _emptied(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(owner, "clear" | "pop")) | ast.Assign([owner], ast.List([]) | ast.Dict([])):
            return ast.unparse(owner)
    return None
