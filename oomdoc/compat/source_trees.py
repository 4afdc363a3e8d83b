"""The syntax around a line of running code."""

import ast
import linecache
import warnings

_EXITS = ("exit", "quit", "sys.exit")


def nodes_around(filename: str, line: int) -> list[ast.AST]:
    """The module, and then each statement that holds the line, from the outermost. Empty if there is no source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return []
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]  # `walk` goes level by level
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or node.lineno)]
    return [tree, *around] if around else []


def gives_up(statement: ast.stmt) -> bool:
    """Whether a statement raises or exits."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func) in _EXITS
    return isinstance(statement, ast.Raise)
