"""The numbers and booleans in Python source, each with its name and the place where it is written."""

import ast
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oomdoc.jobs.settings.switches import WORDS, Span, number_in

_OPERATORS = {ast.Mult: operator.mul, ast.Add: operator.add, ast.Pow: operator.pow, ast.LShift: operator.lshift}
_LARGEST_EXPONENT = 30  # so that reading `9**9**9` takes no time
_READS_ENVIRONMENT = re.compile(r"(\w+\.)?(getenv|environ\.get)")
_NAME = re.compile(r"-{0,2}[A-Za-z_][\w.-]*")


@dataclass(frozen=True)
class Constant:
    name: str  # for a bare argument, what it is passed to, as in `DataLoader(_, 1)`
    value: int | float | bool | str
    spans: tuple[Span, ...]
    statement: int  # the index of the top-level statement that holds it
    is_in_function: bool = False
    is_variables_default: bool = False  # as in os.getenv("BATCH", 64)
    call_lines: range = range(0)  # of a bare argument's call


def constants_in(source: str, file: str) -> Iterator[Constant]:
    """Each constant that is assigned, passed, a default, or in a dictionary. Source that does not parse has none."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    lines = source.split("\n")
    for index, statement in enumerate(module.body):
        for node, is_in_function in _walk(statement):
            for name, expression, traits in _named_expressions(node):
                parts = _equal_parts(expression)
                value = _value_of(parts[0]) if parts else None
                if name and value is not None and all(part.lineno == part.end_lineno for part in parts):
                    spans = tuple(_span_of(part, lines, file) for part in parts)
                    yield Constant(name, value, spans, index, is_in_function, **traits)


def _walk(statement: ast.stmt) -> Iterator[tuple[ast.AST, bool]]:
    """Every node, and whether it is inside a function."""
    waiting: list[tuple[ast.AST, bool]] = [(statement, False)]
    while waiting:
        node, is_inside = waiting.pop()
        yield node, is_inside
        is_inside = is_inside or isinstance(node, ast.FunctionDef | ast.Lambda)
        waiting += [(child, is_inside) for child in ast.iter_child_nodes(node)][::-1]


def _named_expressions(node: ast.AST) -> Iterator[tuple[str, ast.expr | None, dict[str, Any]]]:
    pairs: Any = ()
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs = zip(map(_target_name, targets), values, strict=False)
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value):
            pairs = [(_target_name(target), _default_of_field(value))]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(map(_target_name, keys), values, strict=True)
        case ast.arguments(args=parameters, defaults=defaults, kwonlyargs=keywords, kw_defaults=keyword_defaults):
            names = [parameter.arg for parameter in [*parameters, *keywords]]
            pairs = zip(reversed(names), reversed([*defaults, *keyword_defaults]), strict=False)
        case ast.Call():
            yield from _arguments_of(node)
    for name, expression in pairs:
        yield name, expression, {}


def _arguments_of(call: ast.Call) -> Iterator[tuple[str, ast.expr | None, dict[str, Any]]]:
    """A call's arguments. One that starts with a name, as `get("batch", 64)` does, gives that name its default."""
    first = call.args[0] if call.args else None
    is_about_name = isinstance(first, ast.Constant) and isinstance(first.value, str) and _NAME.fullmatch(first.value)
    subject = _target_name(first) if is_about_name else ""
    if subject.startswith("-"):  # an option, whose longest spelling is its name
        subject = max((name for name in map(_target_name, call.args) if name.startswith("-")), key=len)
    is_variable = bool(subject and _READS_ENVIRONMENT.fullmatch(ast.unparse(call.func)))
    for keyword in call.keywords:
        is_default = subject and keyword.arg == "default"
        name = subject.lstrip("-").replace("-", "_") if is_default else keyword.arg or ""
        yield name, keyword.value, {"is_variables_default": bool(is_default and is_variable)}
    if subject and len(call.args) > 1:
        yield subject, call.args[1], {"is_variables_default": is_variable}
        return
    call_lines = range(call.lineno, (call.end_lineno or call.lineno) + 1)
    for position, argument in enumerate(call.args):
        yield f"{_target_name(call.func)}({position})", argument, {"call_lines": call_lines}


def _default_of_field(value: ast.expr | None) -> ast.expr | None:
    """The 64 of a dataclass's `field(default=64)`, or else the value itself."""
    if isinstance(value, ast.Call) and _target_name(value.func).lower() == "field":
        return next((keyword.value for keyword in value.keywords if keyword.arg == "default"), None)
    return value


def _target_name(target: ast.expr | None) -> str:
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=ast.Constant() as key):
            return _target_name(key)
    return ""


def _equal_parts(expression: ast.expr | None) -> list[ast.expr]:
    """The two sides of a square such as `(224, 224)`, or else the expression alone."""
    if not isinstance(expression, ast.Tuple | ast.List):
        return [expression] if expression else []
    return expression.elts if len({_value_of(side) for side in expression.elts}) == 1 else []


def _value_of(expression: ast.expr) -> Any:
    """The value of a number, a boolean, a number or known word in quotes, or arithmetic such as `5 * 8`."""
    match expression:
        case ast.Constant(value=str(text)):
            return text if text in WORDS else number_in(text)
        case ast.Constant(value=int(value) | float(value)):
            return value if abs(value) < 2**_LARGEST_EXPONENT else None
        case ast.BinOp(left=left, op=symbol, right=right) if type(symbol) in _OPERATORS:
            first, second = _value_of(left), _value_of(right)
            is_vast = isinstance(symbol, ast.Pow | ast.LShift) and (second or 0) > _LARGEST_EXPONENT
            if type(first) is int and type(second) is int and not is_vast:
                return _OPERATORS[type(symbol)](first, second)
    return None


def _span_of(expression: ast.expr, lines: list[str], file: str) -> Span:
    line = lines[expression.lineno - 1].encode()  # the parser counts bytes
    start = len(line[: expression.col_offset].decode())
    text = line[expression.col_offset : expression.end_col_offset].decode()
    if text[0] in "'\"":
        return Span(file, expression.lineno, start + 1, text[1:-1])
    return Span(file, expression.lineno, start, text)
