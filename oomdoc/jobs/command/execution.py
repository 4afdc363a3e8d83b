"""Run a script in this process as Python would, and act when it imports torch."""

import ast
import os
import runpy
import signal
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from oomdoc.compat import imports
from oomdoc.compat.threads import wait_for_threads
from oomdoc.engines.launch import keep_native_allocator
from oomdoc.jobs.command.magics import NotebookShell
from oomdoc.jobs.command.statements import Statement, is_notebook, read_sources, statements_in
from oomdoc.jobs.launching.program import CODE, MODULE, SCRIPT, Program
from oomdoc.jobs.tracing import hooks, rewriting
from oomdoc.system import frames

_MAX_CHAINED_ERRORS = 10  # a bound, since an error's causes may form a cycle


def execute(program: Program) -> None:
    sys.argv = program.argv
    statements = statements_in(sources_of(program))
    run_statements(statements, become_main(program))
    if program.kind == MODULE:
        run_module(program.target)
    wait_for_threads()


def execute_as_python(program: Program, before_exit: Callable[[BaseException], None] = lambda _: None) -> None:
    """Run a program, and end this process as Python would if it raises. `before_exit` first gets the error."""
    try:
        execute(program)
    except BaseException as error:
        before_exit(error)
        if isinstance(error, SystemExit):
            raise
        _hide_our_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _hide_our_frames(error: BaseException | None, depth: int = 0) -> None:
    """Take oomdoc's frames out of a traceback and its causes', so that it reads as it would without oomdoc."""
    if error is None or depth > _MAX_CHAINED_ERRORS:
        return
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        if not frames.is_ours(entry.tb_frame.f_code.co_filename):
            kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    _hide_our_frames(error.__cause__ or error.__context__, depth + 1)


def sources_of(program: Program) -> dict[str, str]:
    """A program's own code, by file name. A module has none, since Python's own machinery finds and runs it."""
    if program.kind == SCRIPT:
        return read_sources(Path(program.target).absolute())
    return {"<string>": program.target} if program.kind == CODE else {}


def run_module(name: str) -> None:
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # what `python -m` calls


def become_main(program: Program) -> dict[str, Any]:
    """Set up `__main__` and the import path as Python or Jupyter would, and return its namespace."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if program.kind != SCRIPT:
        sys.path.insert(0, "" if program.kind == CODE else os.getcwd())
        return vars(main)
    path = Path(program.target).absolute()
    sys.path.insert(0, str(path.resolve().parent))
    if is_notebook(path):
        os.chdir(path.parent)  # as Jupyter does
        os.environ.setdefault("MPLBACKEND", "agg")  # a figure must not wait to be closed
        vars(main).update(display=print, get_ipython=NotebookShell)
    else:
        vars(main).update(__file__=str(path), __cached__=None)
    return vars(main)


def run_statements(statements: Iterable[Statement], namespace: dict[str, Any]) -> None:
    if rewriting.is_on:
        namespace[rewriting.HOOKS_NAME] = hooks
    for statement in statements:
        is_stray_text = isinstance(statement.node, ast.Expr) and isinstance(statement.node.value, ast.Constant)
        if not (is_stray_text and namespace["__doc__"]):  # on its own, it would pass for the docstring
            exec(statement.compiled(), namespace)


def after_torch_import(action: Callable[[], None]) -> None:
    imports.after_import("torch", action, before=lambda: keep_native_allocator(os.environ))
