"""Read a script without running it: where it trains, and which of its lines a value depends on."""

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_TRAINING_CALLS = re.compile(r"\.(backward|fit|fine_tune|fit_one_cycle)$|(?i:trainer)\w*(\(.*\))?\.train$")
_TENSOR_MAKERS = ("randn", "rand", "zeros", "ones", "empty", "summary")
_SMALLEST_IMAGE_SIDE = 8  # anything less is a kernel, or one value a sample

Scope = ast.Module | ast.FunctionDef


def training_functions(tree: ast.Module) -> set[str]:
    """The names of the file's functions that train, themselves or through another of them."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    trainers: set[str] = set()
    while found := {function.name for function in functions if calls_training(function, trainers)} - trainers:
        trainers |= found
    return trainers


def calls_training(node: ast.AST, trainers: set[str]) -> bool:
    calls = (child for child in ast.walk(node) if isinstance(child, ast.Call))
    return any(ast.unparse(call.func) in trainers or is_training_call(call) for call in calls)


def is_training_call(call: ast.Call) -> bool:
    callee = ast.unparse(call.func)
    if callee.endswith(".train") and _is_more_than_a_mode(call):  # model.train(data="coco.yaml", epochs=3)
        return True
    return bool(_TRAINING_CALLS.search(callee))


def _is_more_than_a_mode(call: ast.Call) -> bool:
    """Whether a call of `.train` is given more than the mode that `nn.Module.train` takes."""
    is_data = any(isinstance(argument, ast.Constant) and isinstance(argument.value, str) for argument in call.args)
    is_data |= any(re.search("loader|data|epochs", ast.unparse(argument)) for argument in call.args)
    return is_data or len(call.args) > 1 or any(keyword.arg != "mode" for keyword in call.keywords)


def is_main_guard(statement: ast.AST) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def names_in(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def assigned_in(statement: ast.AST) -> set[str]:
    """The variables that it sets or, as in `model.fc = ...`, changes."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    stores = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
    imports = (node.asname or node.name for node in ast.walk(statement) if isinstance(node, ast.alias))
    return {re.split(r"\W", text)[0] for text in (*map(ast.unparse, stores), *imports)}


def resolve(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    """The value of a dotted name, or None."""
    first, *rest = ast.unparse(expression).split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, namespace.get(first))


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """What runs in a scope, without the functions and classes that it defines."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            yield child
            yield from own_nodes(child)


def chained_calls(value: ast.expr) -> Iterator[ast.Call]:
    """The calls in `Net().to(device).train()`."""
    while isinstance(value, ast.Call):
        yield value
        value = value.func.value if isinstance(value.func, ast.Attribute) else value.func


def statements_of(scope: ast.AST, trainers: set[str]) -> list[ast.stmt]:
    """Its statements that do not train, taken out of the main guard and of any block that does."""
    found: list[ast.stmt] = []
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.stmt):
            continue
        if isinstance(child, DEFINITIONS) or not (is_main_guard(child) or calls_training(child, trainers)):
            found.append(child)
        else:
            found += statements_of(child, trainers)
    return found


def needed_for(names: set[str], statements: list[ast.stmt], modules: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """The statements that make these names what they are, and every name that those use, other than `modules`."""
    needed = []
    names = names - modules
    for statement in reversed(statements):
        if _affected_by(statement) & names:
            needed.append(statement)
            names |= names_in(statement) - modules
    return needed[::-1], names


def _affected_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):  # parser.add_argument(...)
            return names_in(owner)
        case ast.For(iter=parameters) if "requires_grad" in ast.unparse(statement):  # freezing
            return names_in(parameters)
    return assigned_in(statement)


def example_shapes(tree: ast.Module) -> list[tuple[int, ...]]:
    """The shapes written out where the file tries its model, as in `net(torch.randn(1, 3, 224, 224))`."""
    scopes = [tree, *(statement for statement in tree.body if isinstance(statement, ast.FunctionDef))]
    shapes = []
    for call in (node for scope in scopes for node in own_nodes(scope) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        sides = next((value.elts for value in given if isinstance(value, ast.Tuple | ast.List)), call.args)
        shape = [side.value if isinstance(side, ast.Constant) else None for side in sides]
        if name == "summary" and len(shape) == 3:  # given with no batch
            shape = [1, *shape]
        if name in _TENSOR_MAKERS and len(shape) > 3 and all(type(side) is int and side > 0 for side in shape[1:]):
            shapes.append((1, *shape[1:]))
    return [shape for shape in shapes if shape[-1] >= _SMALLEST_IMAGE_SIDE]  # type: ignore[misc, operator]
