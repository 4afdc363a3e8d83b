"""The user's Python, as fixes read it: the file at a site, and the name that an object is given."""

import ast
import os
from pathlib import Path
from typing import NamedTuple

from oomdoc.editing.python_file import PythonFile, last_name
from oomdoc.editing.rewrites import HERE, NoSafeRewrite, Rewrite
from oomdoc.editing.sites import Site, Stack
from oomdoc.jobs.command.plan import Made
from oomdoc.jobs.command.statements import CELL_MARK, notebook_cells
from oomdoc.jobs.settings.sources import is_users
from oomdoc.system.errors import UsageError
from oomdoc.system.sources import read_source

_IN_A_LIBRARY = "that is done inside a library"
_WHILE_BEING_MADE = ("__init__", "register_modules")  # a model, and a diffusers pipeline, call these on themselves
# These give back the object that they are called on or, for `compile`, something that hands on its attributes.
_KEEPS_OBJECT = ("to", "cuda", "train", "eval", "half", "float", "bfloat16", "requires_grad_", "compile")


class Call(NamedTuple):
    file: PythonFile
    node: ast.Call


class Naming(NamedTuple):
    """The statement that gives an object its first name."""

    file: PythonFile
    statement: ast.stmt
    name: str  # such as `model` or `self.net`
    call: ast.Call  # that made the object, or a function that returned it
    hoisting: Rewrite | None = None  # that gives it the name, where it is handed on without one

    def then(self, code: str) -> list[Rewrite]:
        """Run this code as soon as the object has its name."""
        adding = self.file.surround(self.statement, self.statement, f"{HERE}\n{code}", bool(self.hoisting))
        return [self.hoisting, adding] if self.hoisting else [adding]


class UsersCode:
    """Reads each file once. Every method raises `NoSafeRewrite` where the code is not as it needs."""

    def __init__(self) -> None:
        self._files: dict[str, PythonFile] = {}

    def file_of(self, site: Site) -> PythonFile:
        if not is_users(site.file):
            raise NoSafeRewrite(_IN_A_LIBRARY)
        if site.file not in self._files:
            try:
                self._files[site.file] = PythonFile(site.file, source_of(site.file), CELL_MARK in site.file)
            except (UsageError, SyntaxError, ValueError, LookupError):
                raise NoSafeRewrite(f"{os.path.basename(site.file)} cannot be read as Python") from None
        return self._files[site.file]

    def statement_at(self, place: tuple[str | None, int | None]) -> tuple[PythonFile, ast.stmt]:
        """The statement at a finding's place."""
        path, line = place
        if not path or not line or not os.path.exists(path.partition(CELL_MARK)[0]):
            raise NoSafeRewrite(_IN_A_LIBRARY)
        site = Site(os.path.realpath(path), line)
        file = self.file_of(site)
        return file, file.statement_at(site)

    def call_of(self, stack: Stack, *names: str) -> Call:
        """The user's innermost call, which must be of a function or class with one of these names."""
        if stack:
            file = self.file_of(stack[0])
            call = file.call_at(stack[0], names)
            if call:
                return Call(file, call)
        raise NoSafeRewrite(f"the script does not call {names[0]}() itself")

    def naming(self, made: Made | None, noun: str = "model") -> Naming:
        """Follow an object out of the functions that return it, to the statement that names it."""
        for site in made.stack if made else ():
            file = self.file_of(site)
            call = file.call_at(site)
            if not call:
                break
            if last_name(call) in _WHILE_BEING_MADE:
                continue
            value, call = _with_chained_calls(file, call), _without_chained_calls(call)
            if isinstance(file.parent_of(value), ast.Return | ast.Lambda):
                continue
            if target := _target_of(file, value):
                return Naming(file, file.statement_at(site), file.code_of(target), call)
            statement = file.statement_at(site)
            if _is_first_argument_made(file, value, statement):
                name = file.free_name(noun, f"new_{noun}")
                return Naming(file, statement, name, call, file.hoist(value, name))
            break
        raise NoSafeRewrite(f"no line of the script gives the {made.kind if made else noun} a name as it is made")


def source_of(name: str) -> str:
    """The Python of a file, or of a notebook's cell."""
    path, is_cell, _ = name.partition(CELL_MARK)
    return notebook_cells(Path(path))[name] if is_cell else read_source(Path(path))


def _with_chained_calls(file: PythonFile, value: ast.expr) -> ast.expr:
    """`Net().cuda().eval()` for `Net()`."""
    parent = file.parent_of(value)
    call = file.parent_of(parent) if isinstance(parent, ast.Attribute) else parent
    if not isinstance(call, ast.Call) or last_name(call) not in _KEEPS_OBJECT:
        return value
    is_its_own = call.func is parent or (last_name(call) == "compile" and value in call.args)
    return _with_chained_calls(file, call) if is_its_own else value


def _without_chained_calls(call: ast.Call) -> ast.Call:
    """`Net()` for `Net().cuda()`, which is what a site gives where Python records no columns."""
    owner = getattr(call.func, "value", None)
    return _without_chained_calls(owner) if last_name(call) in _KEEPS_OBJECT and isinstance(owner, ast.Call) else call


def _target_of(file: PythonFile, value: ast.expr) -> ast.expr | None:
    """The variable or attribute that this very expression is assigned to."""
    parent = file.parent_of(value)
    target = None
    if isinstance(parent, ast.Assign | ast.AnnAssign):
        target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
    elif isinstance(parent, ast.Tuple):
        targets = _target_of(file, parent)
        if isinstance(targets, ast.Tuple) and len(targets.elts) == len(parent.elts):
            target = targets.elts[parent.elts.index(value)]
    is_unpacked = isinstance(target, ast.Tuple) and not isinstance(value, ast.Tuple)
    return None if is_unpacked else target


def _is_first_argument_made(file: PythonFile, value: ast.expr, statement: ast.stmt) -> bool:
    """Whether it is an argument that could as well be made before its statement, since nothing is made before it."""
    around = list(file.ancestors(value))
    if statement not in around or not isinstance(statement, ast.Assign | ast.Expr | ast.Return):
        return False
    between = around[1 : around.index(statement)]
    is_argument = bool(between) and all(isinstance(node, ast.Call | ast.keyword | ast.Attribute) for node in between)
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call) and node not in around)
    is_first = all((call.lineno, call.col_offset) >= (value.lineno, value.col_offset) for call in calls)
    return is_argument and is_first and not isinstance(between[0], ast.Attribute)
