"""Runs a notebook's cells in the user's IPython, as "Run All" would: `python -m _windtunnel.child.notebook FILE`."""

import ast
import os
import sys
from types import CodeType
from typing import Any

from ..core.notebook import Cell, read_cells

try:
    from IPython.core.compilerop import CachingCompiler
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config
except ImportError:
    sys.exit(f"A notebook needs IPython, which {sys.executable} lacks. Install it there with pip.")

_PATH = os.path.abspath(sys.argv[1])


class _Compiler(CachingCompiler):
    """Places all code in the notebook's file, also what a magic such as %%time compiles itself."""

    cell = Cell(1, "")

    def cache(self, *_: Any, **__: Any) -> str:
        return _PATH

    def ast_parse(self, source: str, filename: str = "", symbol: str = "exec") -> ast.AST:
        own = [line.strip() for line in self.cell.source.split("\n")]
        first = next((line.strip() for line in source.split("\n") if line.strip()), "")
        # IPython has taken away blank lines before the code, or a magic's own line, or has rewritten a `!` line.
        offset = own.index(first) if first in own else next((n for n, line in enumerate(own) if line), 0)
        blank = len(source) - len(source.lstrip("\n"))
        tree: ast.AST = super().ast_parse("\n" * (self.cell.first_line - 1 + offset) + source[blank:], _PATH, symbol)
        return tree

    def __call__(self, source: Any, filename: str, symbol: str, **options: Any) -> CodeType:
        code: CodeType = super().__call__(source, _PATH, symbol, **options)
        return code


class _Shell(InteractiveShell):
    system = InteractiveShell.system_raw
    error: BaseException | None = None
    """Kept here, since a magic such as %%capture runs its cell itself, and drops the result."""

    def showtraceback(self, *_: Any, **__: Any) -> None:
        self.error = sys.exc_info()[1]

    showsyntaxerror = showtraceback

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no screen, and %matplotlib asks for one."""


def main() -> None:
    cells = read_cells(_PATH)
    os.chdir(os.path.dirname(_PATH))  # As Jupyter does.
    sys.path[:1], sys.argv[:] = [os.getcwd()], [_PATH]
    os.environ["MPLBACKEND"] = "agg"
    shell: Any = _Shell.instance(config=Config(HistoryManager=Config(enabled=False)), compiler_class=_Compiler)
    shell.user_ns["__file__"] = _PATH
    for shell.compile.cell in cells:
        result = shell.run_cell(shell.compile.cell.source)
        if error := shell.error or result.error_before_exec or result.error_in_exec:
            raise error


main()
