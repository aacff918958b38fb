"""The parts of the user's source that can still run, seen from the end of a step."""

import argparse
import ast
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Literal, NamedTuple

import torch

from ..frames import is_ours, is_users
from .syntax import FUNCTIONS, Scope, blocks_around, body_of

When = Literal["every-step", "now-and-then", "afterwards"]
"""The first two lie in loops that are under way."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CALLBACK = re.compile(r"on_\w*(epoch|step|batch)\w*|finetune_function")
_MOST_CALLS_DEEP = 4


class Ahead(NamedTuple):
    node: ast.AST
    scope: Scope
    when: When
    line: tuple[str, int]
    """Its own, or that of the call that leads to it."""


class Lookout:
    """Follows the user's functions on the stack, those of theirs that these call, and their callbacks."""

    def __init__(self) -> None:
        self._seen: set[tuple[ast.AST, When]] = set()
        self._running: dict[CodeType, Scope] = {}

    def nodes(self) -> Iterator[Ahead]:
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
    ) -> Iterator[Ahead]:
        for node in nodes:
            is_known = (node, when) in self._seen or (when == "now-and-then" and (node, "every-step") in self._seen)
            if is_known or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                continue
            self._seen.add((node, when))
            lines = (*calls, (scope.file, getattr(node, "lineno", 0)))
            yield Ahead(node, scope, when, lines[0])
            if isinstance(node, ast.If):
                branches = node.orelse if scope.is_switched_off(node.test) else ast.iter_child_nodes(node)
                yield from self._walk(branches, scope, "now-and-then" if when == "every-step" else when, calls)
                continue
            yield from self._walk(ast.iter_child_nodes(node), scope, when, calls)
            if isinstance(node, ast.Call) and len(calls) < _MOST_CALLS_DEEP and (called := users_function(node, scope)):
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
                yield from [statement] * (statement is not holder)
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
