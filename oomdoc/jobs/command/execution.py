"""Run a script in this process as Python would, and act when it imports torch."""

import ast
import os
import runpy
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from oomdoc.compat import imports
from oomdoc.engines.launch import keep_native_allocator
from oomdoc.jobs.command.magics import NotebookShell
from oomdoc.jobs.command.program import Statement, is_notebook, read_program


def execute(command: Sequence[str], is_module: bool) -> None:
    sys.argv = list(command)
    if is_module:
        run_module(command[0])
        return
    path = Path(command[0]).absolute()
    statements = read_program(path)
    run_statements(statements, become_main(path))


def run_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # what `python -m` calls


def become_main(path: Path) -> dict[str, Any]:
    """Set up `__main__` as Python or Jupyter would, and return its namespace."""
    sys.path.insert(0, str(path.resolve().parent))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if is_notebook(path):
        os.chdir(path.parent)  # as Jupyter does
        os.environ.setdefault("MPLBACKEND", "agg")  # a figure must not wait to be closed
        vars(main).update(display=print, get_ipython=NotebookShell)
    else:
        vars(main).update(__file__=str(path), __cached__=None)
    return vars(main)


def run_statements(statements: Iterable[Statement], namespace: dict[str, Any]) -> None:
    for statement in statements:
        is_stray_text = isinstance(statement.node, ast.Expr) and isinstance(statement.node.value, ast.Constant)
        if not (is_stray_text and namespace["__doc__"]):  # on its own, it would pass for the docstring
            exec(statement.compiled(), namespace)


def after_torch_import(action: Callable[[], None]) -> None:
    imports.after_import("torch", action, before=lambda: keep_native_allocator(os.environ))
