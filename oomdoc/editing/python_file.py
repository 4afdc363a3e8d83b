"""One of the user's Python files or cells: what stands at a site, and the rewrites that would change it."""

import ast
import itertools
import re
from collections.abc import Iterator

from oomdoc.editing.rewrites import HERE, Extent, Hoist, NoSafeRewrite, Rewrite, SetKeyword, Substitute, Surround
from oomdoc.editing.sites import Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Module)


class PythonFile:
    """A fix asks it for nodes, and then for rewrites of them. It never changes, and so serves every fix."""

    def __init__(self, name: str, source: str, is_cell: bool = False) -> None:
        self.name = name
        self.is_cell = is_cell
        self.tree = ast.parse(source)
        self._source = source
        self._names = names_in(self.tree)
        self._lines = source.split("\n")
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    # Reading

    def call_at(self, site: Site, names: tuple[str, ...] = ()) -> ast.Call | None:
        """The call that was running or, where only its line is known, the outermost there with one of any `names`."""
        calls = (
            node for node in self._parents if isinstance(node, ast.Call) and (not names or last_name(node) in names)
        )
        return next((call for call in calls if site.end in (None, _end_of(call)) and self.holds(call, site)), None)

    def statement_at(self, site: Site) -> ast.stmt:
        """The innermost statement that holds a site."""
        holding = [node for node in self._parents if isinstance(node, ast.stmt) and self.holds(node, site)]
        if not holding:
            raise NoSafeRewrite("its file has changed meanwhile")
        return holding[-1]

    def holds(self, node: ast.stmt | ast.expr, site: Site) -> bool:
        if site.file != self.name:
            return False
        if site.end:
            return (node.lineno, node.col_offset) < site.end <= _end_of(node)
        return node.lineno <= site.line <= _end_of(node)[0]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node and those around it, up to its function or module, which comes last."""
        yield node
        while not isinstance(node, ast.Module):
            node = self._parents[node]
            yield node
            if isinstance(node, _SCOPES):
                return

    def parent_of(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def scope_of(self, node: ast.AST) -> ast.AST:
        return list(self.ancestors(node))[-1]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that holds this one."""
        blocks = (getattr(self._parents[statement], name, []) for name in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if statement in block)

    def code_of(self, node: ast.AST) -> str:
        return ast.get_source_segment(self._source, node) or ""

    def free_name(self, *wanted: str) -> str:
        """The first of these names that the file does not use or, failing those, one like it."""
        names = itertools.chain(wanted, (f"{wanted[0]}_{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self._names)

    # Rewriting

    def substitute(self, expression: ast.expr, template: str) -> Rewrite:
        return Substitute(self.name, self._extent(expression), template)

    def hoist(self, expression: ast.expr, name: str) -> Rewrite:
        return Hoist(self.name, self._extent(expression), name)

    def set_keyword(self, call: ast.Call, name: str, value: str | None) -> Rewrite:
        return SetKeyword(self.name, self._extent(call), name, value)

    def surround(self, first: ast.stmt, last: ast.stmt, template: str, keeps_last_out: bool = False) -> Rewrite:
        return Surround(self.name, self._extent(first), self._extent(last), template, keeps_last_out)

    def after(self, statement: ast.stmt, code: str) -> Rewrite:
        return self.surround(statement, statement, f"{HERE}\n{code}")

    def before(self, statement: ast.stmt, code: str) -> Rewrite:
        return self.surround(statement, statement, f"{code}\n{HERE}")

    def remove(self, statement: ast.stmt) -> Rewrite:
        return self.surround(statement, statement, "")

    def at_top(self, code: str, user: ast.stmt | ast.expr) -> Rewrite:
        """Add lines after the imports that come before the code that is to use them."""
        imports = self._imports_before(user)
        if imports:
            return self.after(imports[-1], code)
        return self.before(self.tree.body[0 if ast.get_docstring(self.tree) is None else 1], code)

    def importing(self, module: str, name: str | None, user: ast.stmt | ast.expr) -> tuple[str, tuple[Rewrite, ...]]:
        """How `user` can spell a module, or a name in it, and the import that this takes."""
        wanted = name or module
        for statement in self._imports_before(user):
            if getattr(statement, "module", None) != (module if name else None):
                continue
            for alias in statement.names:
                if alias.name == wanted:
                    return alias.asname or wanted, ()
        if name and self.free_name(name) != name:
            spelling, rewrites = self.importing(module, None, user)
            return f"{spelling}.{name}", rewrites
        return wanted, (self.at_top(f"from {module} import {name}" if name else f"import {module}", user),)

    def _imports_before(self, user: ast.stmt | ast.expr) -> list[ast.Import | ast.ImportFrom]:
        imports = (node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
        return [node for node in imports if _end_of(node) <= (user.lineno, user.col_offset)]

    def _extent(self, node: ast.stmt | ast.expr) -> Extent:
        def in_characters(line: int, column: int) -> tuple[int, int]:
            return line, len(self._lines[line - 1].encode()[:column].decode())

        return Extent(*in_characters(node.lineno, node.col_offset), *in_characters(*_end_of(node)))


def last_name(node: ast.AST) -> str:
    """`AdamW` for `torch.optim.AdamW`, and for a call of it."""
    match node:
        case ast.Call(func=function):
            return last_name(function)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def names_in(tree: ast.AST) -> set[str]:
    """Every variable that the code reads, sets, defines or imports."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=imported, asname=renamed):
                names.add(renamed or imported)
    return names


def mentions(node: ast.AST, pattern: str) -> bool:
    """Whether a variable or an attribute in this code has a name that matches."""
    return any(re.fullmatch(pattern, last_name(part)) for part in ast.walk(node))


def keyword_of(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _end_of(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
