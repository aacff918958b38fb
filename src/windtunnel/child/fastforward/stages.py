"""Where the source begins another stage of the job, which steady steps say nothing about."""

import ast
import re
from collections.abc import Callable

import torch

from ...core.trace.notes import StageKind
from ...core.trace.shared import Frame
from ..gpu.memory import is_on_device
from .ahead import Ahead, Lookout, users_function
from .syntax import Scope

# For calls that cannot be looked up, or whose code is a library's.
_MAKES_AN_OPTIMIZER = re.compile(r"(.*\.)?(optim\.[A-Z]\w*|(create|build|make|get)_optimizer(_v2)?|add_param_group)")
_RUNS_A_TRAINER = re.compile(r".*[tT]rainer\w*(\(.*\))?\.(train|fit)")
_MAKES_A_MODEL = re.compile(r".*(Model|Pipeline)\w*\.from_(pretrained|config)|(.*\.)?create_model")
_LEAST_KEPT_ELEMENTS = 1 << 16


def find_stages(modules: list[torch.nn.Module], *, is_training: bool) -> dict[StageKind, Frame]:
    """What the script seems to do later, and at which line. Call it at the end of a step."""
    ahead = list(Lookout().nodes())
    later = [each for each in ahead if each.when != "every-step"]
    # A GAN freezes and thaws its networks within each step.
    toggles = any(_unfreezes(each) for each in ahead if each.when == "every-step")
    thaws = not toggles and any(map(_unfreezes, later)) and _has_frozen_weights(modules)
    emptied = {_emptied(each.node) for each in ahead if each.when != "afterwards"}
    rules: dict[StageKind, Callable[[Ahead], bool]] = {
        "unfreezing": lambda each: thaws and _unfreezes(each),
        "training": _trains_anew,
        "another-model": lambda each: not is_training and _makes_a_model(each),
        "kept-tensor": lambda each: _keeper(each) not in {None, *emptied},
    }
    found = {kind: next(filter(holds, later), None) for kind, holds in rules.items()}
    return {kind: Frame(*each.line, "", True, None) for kind, each in found.items() if each}


def _trains_anew(ahead: Ahead) -> bool:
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


def _makes_a_model(ahead: Ahead) -> bool:
    if not isinstance(call := ahead.node, ast.Call):
        return False
    if isinstance(target := ahead.scope.value_of(call.func), type):
        return issubclass(target, torch.nn.Module) and bool(users_function(call, ahead.scope))
    return bool(_MAKES_A_MODEL.fullmatch(ast.unparse(call.func)))


def _unfreezes(ahead: Ahead) -> bool:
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


def _keeper(ahead: Ahead) -> str | None:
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
    return is_on_device(value := scope.value_of(node)) and value.numel() >= _LEAST_KEPT_ELEMENTS


def _emptied(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(owner, "clear" | "pop")) | ast.Assign([owner], ast.List([]) | ast.Dict([])):
            return ast.unparse(owner)
    return None
