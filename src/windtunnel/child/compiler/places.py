"""Where in the script a node of a compiled graph came from."""

import re
from typing import Any, NamedTuple

from ...core.trace.shared import Frame
from ..frames import is_ours, is_users

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_NAME = re.compile(r"\w+")
_PLUMBING = {"getattr", "_modules", "_orig_mod"}


class Place(NamedTuple):
    lines: tuple[tuple[str, int, str], ...]
    """File, line and function, outermost first."""
    from_self: tuple[str, ...] | None = None
    """The module's path from a local variable, which in a compiled `forward` is the running module."""
    from_class: tuple[str, ...] = ()
    """Its path from the class of the outermost module that the graph calls."""

    @staticmethod
    def of(node: Any) -> "Place":
        found = _FRAME.findall(node.meta.get("stack_trace") or "")
        lines = tuple((file, int(line), function) for file, line, function in found if not is_ours(file))
        modules = list((node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values())
        if not modules:
            return Place(lines)
        outermost, innermost = _names(modules[0][0]), _names(modules[-1][0])
        from_self = innermost[2:] if innermost[:1] == ("L",) else None
        return Place(lines, from_self, (modules[0][1].__name__, *innermost[len(outermost) :]))

    def stack(self, caller: Frame | None) -> Frame | None:
        for file, line, function in self.lines:
            caller = Frame(file, line, function, is_users(file), caller)
        return caller

    def module(self, caller: str) -> str:
        path = self.from_self if caller and self.from_self is not None else self.from_class
        return ".".join(filter(None, (caller, *path)))


def _names(source: str) -> tuple[str, ...]:
    """Dynamo names a module by the expression that reaches it, such as `getattr(L['self'].blocks, '0').mlp`."""
    return tuple(name for name in _NAME.findall(source) if name not in _PLUMBING)
