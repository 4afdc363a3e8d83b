"""The start of a script that is the same in every trial: its imports, and its set-up where forking after it is safe."""

import ast
import contextlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import psutil

from oomdoc.compat import patches
from oomdoc.jobs.command.plan import SharedStart
from oomdoc.jobs.command.statements import Statement
from oomdoc.jobs.settings.reading import FilesRead
from oomdoc.system import frames

_SETS_VARIABLES = re.compile(r"environ\[[^]]*\] =|environ\.(setdefault|update|pop)|putenv|load_dotenv")


def import_libraries(statements: Sequence[Statement]) -> None:
    """Import the libraries that the script imports before it could have set a variable that they read."""
    for node in (statement.node for statement in statements):
        if _SETS_VARIABLES.search(ast.unparse(node)):
            return
        if isinstance(node, ast.Import | ast.ImportFrom) and all(map(_is_installed, _packages_of(node))):
            with contextlib.suppress(Exception):  # the script will meet it at its own line
                exec(compile(ast.Module([node], []), "<oomdoc import>", "exec"), {})


def import_all(names: Sequence[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _packages_of(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return [name.partition(".")[0] for name in names]


def _is_installed(package: str) -> bool:
    with contextlib.suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(package)
        return bool(spec and spec.origin and _is_librarys(spec.origin))
    return False


def _is_librarys(filename: object) -> bool:
    return isinstance(filename, str) and frames.origin_of(filename) in (frames.LIBRARY, frames.TORCH)


class StartFinder:
    """Follows the first run of a script, to see how much of it later trials can share.

    `ScriptRun` makes one in the first trial, runs the statements that `each_statement` yields, and then asks for the
    `result`. Sharing stops at the first statement that reads the arguments, starts CUDA, leaves a file open or a thread
    running, or makes something that a trial has to see. The choice of knobs may shorten it further.
    """

    def __init__(self, statements: Sequence[Statement], files_read: FilesRead) -> None:
        self._statements = statements
        self._files_read = files_read
        self._shared = 0  # a count of leading statements
        self._is_shareable = True
        self._known = set(sys.modules)
        self._libraries: tuple[str, ...] | None = None
        self._resources = _resources()
        patches.START_CUDA.wrap(self._start_cuda)
        Arguments.on_read = self.stop_sharing

    def stop_sharing(self) -> None:
        """Share no more: the script has done something that depends on the trial, or that a trial has to see."""
        self._is_shareable = False

    def each_statement(self, is_untouched: Callable[[], bool]) -> Iterator[Statement]:
        for index, statement in enumerate(self._statements):
            self._files_read.statement = index
            yield statement
            # Forks would share an open file's position, and lose a thread.
            self._is_shareable = self._is_shareable and is_untouched() and _resources() == self._resources
            if self._is_shareable:
                self._shared += 1

    def result(self) -> SharedStart:
        counted = enumerate(self._statements, 1)
        setting = [count for count, statement in counted if _SETS_VARIABLES.search(ast.unparse(statement.node))]
        libraries = self._new_libraries() if self._libraries is None else self._libraries
        return SharedStart(self._shared, libraries, max(setting, default=0))

    def _start_cuda(self, start: Callable[[], None]) -> None:
        self.stop_sharing()
        importing = _packages_being_imported() if self._libraries is None else None
        if importing:  # a library starts CUDA as it is imported, so neither it nor any later one can be shared
            self._libraries = tuple(name for name in self._new_libraries() if name.partition(".")[0] not in importing)
        start()

    def _new_libraries(self) -> tuple[str, ...]:
        new = ((name, module) for name, module in list(sys.modules.items()) if name not in self._known)
        return tuple(name for name, module in new if _is_librarys(getattr(module, "__dict__", {}).get("__file__")))


class Arguments(list[str]):
    """Stands in for `sys.argv`, and tells `StartFinder` when the script reads it.

    A worker makes one, which each trial fills anew. A library may have kept the list itself as it was imported.
    """

    on_read: ClassVar[Callable[[], None]] = staticmethod(lambda: None)

    def __getitem__(self, index: Any) -> Any:
        Arguments.on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        Arguments.on_read()
        return super().__iter__()

    def __len__(self) -> int:
        Arguments.on_read()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        return word in list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _packages_being_imported() -> set[str]:
    frame: Any = sys._getframe()
    packages = set()
    while frame:
        if frame.f_code.co_name == "<module>" and _is_librarys(frame.f_code.co_filename):
            packages.add(frame.f_globals["__name__"].partition(".")[0])
        frame = frame.f_back
    return packages


def _resources() -> tuple[int, ...]:
    """The process's counts of threads and open files, where it can fork."""
    process = psutil.Process()
    return (process.num_threads(), process.num_fds()) if hasattr(os, "fork") else ()
