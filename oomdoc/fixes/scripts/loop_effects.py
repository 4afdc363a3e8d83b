"""What a script's loop does for each batch besides computing its loss. Under micro-batches that is done more often."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence

from oomdoc.editing.python_file import PythonFile, last_name, names_in

# Calls that are made for their effect, and have none on the training or none that grows with their number.
_HARMLESS_CALLS = re.compile(
    r"print|write|flush|info|debug|warning|log.*|add_scalars?|set_postfix.*|set_description.*|append|extend|update|"
    r"zero_grad|backward|train|eval|requires_grad_|synchronize|empty_cache"
)


def variables_set_by(statements: Iterable[ast.AST]) -> set[str]:
    """Each as it is written, such as `loss` or `self.hidden`. Setting an item of one sets it."""
    return {_variable_of(node) for node in _nodes_of(statements) if isinstance(getattr(node, "ctx", None), ast.Store)}


def variables_read_by(statements: Iterable[ast.AST]) -> set[str]:
    nodes = _nodes_of(statements)
    read = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load))
    added_to = (node.target for node in nodes if isinstance(node, ast.AugAssign))
    return set(map(_variable_of, [*read, *added_to]))


def carried_state(forward: Sequence[ast.stmt], rest: Sequence[ast.stmt], loop_target: ast.AST | None) -> list[str]:
    """The variables that one batch leaves for the next one's forward pass, as a recurrent net's state is."""
    fresh = variables_set_by([loop_target] if loop_target else [])
    inherited = set()
    for statement in _flattened(forward):
        if isinstance(statement, ast.AugAssign):  # a running total, unless something else reads it
            inherited |= variables_read_by([statement.value]) - fresh
        elif not (isinstance(statement, ast.Expr) and _adds_to_owner(statement.value)):
            inherited |= variables_read_by([statement]) - fresh
            fresh |= variables_set_by([statement])
    filled = (call.func.value for call in _calls_for_effect([*forward, *rest]) if _adds_to_owner(call))  # type: ignore[attr-defined]
    return sorted(inherited & (variables_set_by([*forward, *rest]) | set(map(_variable_of, filled))))


def other_effects(file: PythonFile, statements: Sequence[ast.stmt]) -> list[int]:
    """The lines of the calls that may change something, such as an average of the weights."""
    calls = _calls_for_effect(statements)
    return [
        call.lineno for call in calls if not _HARMLESS_CALLS.fullmatch(last_name(call)) or _is_averaging(file, call)
    ]


def _is_averaging(file: PythonFile, call: ast.Call) -> bool:
    return bool(re.search(r"(?i)(?<![a-z])(ema|swa|teacher)", file.code_of(call.func)))


def _adds_to_owner(call: ast.expr) -> bool:
    is_method = isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
    return is_method and last_name(call) in ("append", "extend", "update")


def _nodes_of(statements: Iterable[ast.AST]) -> list[ast.AST]:
    """Without the variables of comprehensions, which are their own."""
    nodes: list[ast.AST] = []
    for statement in statements:
        inside = list(ast.walk(statement))
        own = {name for node in inside if isinstance(node, ast.comprehension) for name in names_in(node.target)}
        nodes += (node for node in inside if getattr(node, "id", None) not in own)
    return nodes


def _calls_for_effect(statements: Iterable[ast.stmt]) -> Iterator[ast.Call]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value


def _flattened(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """Open each block into its head and its body, in the order in which they run."""
    for statement in statements:
        if isinstance(statement, ast.With | ast.For | ast.If):
            yield from (part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt))
            yield from _flattened([*statement.body, *getattr(statement, "orelse", ())])
        else:
            yield statement


def _variable_of(node: ast.AST) -> str:
    return _variable_of(node.value) if isinstance(node, ast.Subscript) else ast.unparse(node)
