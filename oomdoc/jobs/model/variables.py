"""What a script's names stand for, read from its assignments and from the calls between its own functions."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from oomdoc.jobs.model.loading.scripts import Scope, own_nodes

_KEEPS_ITS_OWNER = re.compile(r"(to|cuda|cpu|train|eval|half|float|bfloat16|apply|requires_grad_)$")
_KEEPS_ITS_ARGUMENT = re.compile(r"\w*(DataParallel|DDP|FSDP|compile|prepare\w*|sync_batchnorm|peft_model|setup\w*)$")


@dataclass(frozen=True)
class Value:
    """An expression that a variable is given."""

    name: str
    expression: ast.expr
    scope: Scope  # in which the expression stands


def called_name(call: ast.Call) -> str:
    """`backward` for `loss.backward()`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def calls_in(scope: ast.AST) -> list[ast.Call]:
    return [node for node in own_nodes(scope) if isinstance(node, ast.Call)]


class Variables:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.scopes: list[Scope] = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))]
        self._classes = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
        self._values: dict[tuple[ast.AST, str], list[Value]] = defaultdict(list)
        self.assigned = [value for scope in self.scopes for value in _assignments(scope)]
        for value in self.assigned:
            self._values[self._home(value.name, value.scope), value.name].append(value)
        calls = [(scope, call) for scope in self.scopes for call in calls_in(scope)]
        self.callers: dict[Scope, list[tuple[Scope, ast.Call]]] = defaultdict(list)
        for scope, call in calls:
            if function := self.function_of(call, scope):
                self.callers[function].append((scope, call))
                self._pass(call, scope, function)

    def values_of(self, node: ast.expr, scope: Scope) -> list[Value]:
        """For a name, or for an attribute such as `self.model`."""
        name, home = ast.unparse(node), self._home(ast.unparse(node), scope)
        while not self._values.get((home, name)) and home is not self.tree:
            home = self.parents[home]
        return self._values.get((home, name), [])

    def origins(self, node: ast.expr, scope: Scope, seen: frozenset[Value] = frozenset()) -> set[Value]:
        """The assignments that made what an expression holds, through moves, wrappers and parameters."""
        node = unwrapped(node)
        found = set()
        for value in self.values_of(node, scope) if _is_name(node) else ():
            if value not in seen:
                is_alias = _is_name(unwrapped(value.expression))
                found |= self.origins(value.expression, value.scope, seen | {value}) if is_alias else {value}
        return found

    def mentioned(self, node: ast.AST, scope: Scope) -> set[Value]:
        names = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
        return {origin for name in names for origin in self.origins(name, scope)}

    def function_of(self, call: ast.Call, scope: Scope) -> ast.FunctionDef | None:
        """The file's own function, constructor or method that a call runs."""
        match call.func:
            case ast.Name(id=name) if name in self._classes:
                return _method(self._classes[name], "__init__")
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if method := _method(self.class_of(scope), name):
                return method
            case ast.Attribute(value=owner, attr=name) if method := _method(self._kind_of(owner, scope), name):
                return method
            case ast.Name(id=name):
                for each in self.scopes:
                    if isinstance(each, ast.FunctionDef) and each.name == name and not self.class_of(each, direct=True):
                        return each
        kind = self._kind_of(call.func, scope)
        return _method(kind, "forward") or _method(kind, "__call__")

    def class_of(self, scope: ast.AST, direct: bool = False) -> ast.ClassDef | None:
        around = [self.parents.get(scope)] if direct else self.around(scope)
        return next((each for each in around if isinstance(each, ast.ClassDef)), None)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def _kind_of(self, node: ast.expr, scope: Scope) -> ast.ClassDef | None:
        makers = [unwrapped(each) for each in (node, *(value.expression for value in self.origins(node, scope)))]
        names = sorted(ast.unparse(each.func) for each in makers if isinstance(each, ast.Call))
        return next((self._classes[name] for name in names if name in self._classes), None)

    def _home(self, name: str, scope: Scope) -> ast.AST:
        return (self.class_of(scope) or scope) if name.startswith("self.") else scope

    def _pass(self, call: ast.Call, scope: Scope, function: ast.FunctionDef) -> None:
        names = [each.arg for each in function.args.args if each.arg != "self"]
        for name, given in [*zip(names, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]:
            if name:
                self._values[function, name].append(Value(name, given, scope))


def unwrapped(node: ast.expr) -> ast.expr:
    """`net` for `DataParallel(net.cuda())`."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if _KEEPS_ITS_OWNER.match(method):
            return unwrapped(owner)
        case ast.Call(args=[first, *_]) if _KEEPS_ITS_ARGUMENT.match(called_name(node)):
            return unwrapped(first)
        case ast.Attribute(value=owner, attr="module"):
            return unwrapped(owner)
        case ast.IfExp(body=body, orelse=other):
            return unwrapped(other if isinstance(body, ast.Constant) else body)
    return node


def _is_name(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self")


def _method(kind: ast.ClassDef | None, name: str) -> ast.FunctionDef | None:
    methods = (each for each in (kind.body if kind else ()) if isinstance(each, ast.FunctionDef))
    return next((each for each in methods if each.name == name), None)


def _assignments(scope: Scope) -> Iterator[Value]:
    for node in own_nodes(scope):
        match node:
            case ast.Assign(targets=targets, value=given):
                yield from (value for target in targets for value in _bound(target, given, scope))
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                yield from _bound(node.target, node.value, scope)
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                yield from _bound(target, ast.copy_location(ast.Starred(items), items), scope)
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append"), args=[item]):
                yield Value(name, ast.copy_location(ast.List([item]), item), scope)


def _bound(target: ast.expr, given: ast.expr, scope: Scope) -> Iterator[Value]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield Value(ast.unparse(target), given, scope)
        return
    # As in `model, optimizer = accelerator.prepare(model, optimizer)`, each may come back in its place.
    is_passed = isinstance(given, ast.Call) and _KEEPS_ITS_ARGUMENT.match(called_name(given))
    items = getattr(given, "args" if is_passed else "elts", [])
    for at, part in enumerate(target.elts):
        yield from _bound(part, items[at] if len(items) == len(target.elts) else given, scope)
