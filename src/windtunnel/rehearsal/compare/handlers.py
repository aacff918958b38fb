"""Whether the code around an allocation could catch its out-of-memory error and go on."""

import ast
import tokenize
from functools import cache

from windtunnel.core.trace.shared import Frame

_ITS_CLASSES = {"OutOfMemoryError", "RuntimeError", "Exception", "BaseException"}
_WAYS_OUT = (ast.Return, ast.Continue, ast.Break)


def may_be_caught(stack: Frame | None) -> bool:
    """Yes where in doubt, which costs only another rehearsal."""
    if stack is None:
        return True
    for frame in stack.outwards():
        guarded = _guarded_lines(frame.file)
        if frame.is_users if guarded is None else any(frame.line in lines for lines in guarded):
            return True
    return False


@cache
def _guarded_lines(file: str) -> list[range] | None:
    """None where the source cannot be read."""
    try:
        with tokenize.open(file) as source:
            tree = ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return None
    return [
        range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if (isinstance(node, ast.Try) and any(map(_swallows, node.handlers)))
        or (isinstance(node, ast.With) and any("suppress" in ast.unparse(item).lower() for item in node.items))
    ]


def _swallows(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = [ast.unparse(kind).rpartition(".")[2] if kind else "BaseException" for kind in kinds]
    # A name that is not written like a class, such as OOM_ERRORS, may hold any.
    if not any(name in _ITS_CLASSES or name.isupper() or not name[:1].isupper() for name in names):
        return False
    last = handler.body[-1]
    raises_it_again = isinstance(last, ast.Raise) and (last.exc is None or ast.unparse(last.exc) == handler.name)
    return not raises_it_again or any(isinstance(node, _WAYS_OUT) for node in ast.walk(handler))
