"""Whether a line of source may depend on what other lines of its function have read. It goes by variables' names."""

import ast
from collections.abc import Collection, Iterator

from oomdoc.compat.source_trees import gives_up, nodes_around

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_COLLECTING = ("append", "extend", "add", "update")


def source_of(filename: str, line: int, reading_lines: Collection[int]) -> int | None:
    """The one of `reading_lines` whose values reach the statement at `line`, or a condition that leads to it."""
    around = nodes_around(filename, line)
    scopes = [node for node in around if isinstance(node, _SCOPES)]
    if not scopes:
        return line if line in reading_lines else None
    statements = list(_statements_in(scopes[-1]))
    origins: dict[str, int] = {}  # for each variable, the reading line that it depends on
    for statement in statements * 2:  # twice, since a loop carries values back to earlier lines
        if origin := _origin_of(statement, origins, reading_lines):
            origins.update(dict.fromkeys(_names_changed(statement), origin))
    holding = [node for node in around if isinstance(node, ast.stmt)]
    conditions = [node for node in holding if isinstance(node, ast.If)]
    failing = conditions[-1] if conditions and gives_up(holding[-1]) else holding[-1]
    return _origin_of(failing, origins, reading_lines)


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements of a function or module, without those of the functions inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*_SCOPES, ast.expr)):
            if isinstance(child, ast.stmt):
                yield child
            yield from _statements_in(child)


def _expressions_in(statement: ast.stmt) -> list[ast.AST]:
    """The nodes of a statement's own expressions, without its body and without an assertion's message."""
    parts = [statement.test] if isinstance(statement, ast.Assert) else ast.iter_child_nodes(statement)
    return [node for part in parts if isinstance(part, ast.expr) for node in ast.walk(part)]


def _origin_of(statement: ast.stmt, origins: dict[str, int], reading_lines: Collection[int]) -> int | None:
    nodes = _expressions_in(statement)
    for node in nodes:
        if isinstance(node, ast.expr) and node.lineno in reading_lines:
            return node.lineno
    used = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return next((origins[name] for name in used if name in origins), None)


def _names_changed(statement: ast.stmt) -> Iterator[str]:
    """The variables that a statement assigns, or collects something in."""
    for node in _expressions_in(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        is_collecting = isinstance(node, ast.Attribute) and node.attr in _COLLECTING
        is_setting_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        owner = getattr(node, "value", None)
        if (is_collecting or is_setting_item) and isinstance(owner, ast.Name):
            yield owner.id
