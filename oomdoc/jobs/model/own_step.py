"""Read one step of a script's own loop: its loss, and its forward passes."""

import ast
import enum
import re
from collections.abc import Iterable

from oomdoc.jobs.model.loading.scripts import Scope, own_nodes
from oomdoc.jobs.model.variables import Value, Variables, arguments_of, called_name, calls_in, unwrapped

LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_MAX_PLAIN_OPERATIONS = 3  # on the output, as in `((out - y) ** 2).mean()`: about what the guessed loss takes

# Matched without case or underscores, so that they cover functions and classes.
_PLAIN_LOSS = re.compile(
    r"(crossentropy|nll|mse|l1|smoothl1|huber|kldiv|(bce|binarycrossentropy)(withlogits)?)(loss)?$"
)
_REDUCTION = re.compile(r"(mean|sum|norm|logsumexp|item)$")
_FREE = re.compile(
    r"(view(as)?|reshape|flatten|(un)?squeeze|permute|transpose|t|detach|to|cuda|values|items|chunk|zip)$"
)
_NO_TENSOR = re.compile(r"(size|dim|numel|len|isinstance|shape|device|dtype|(named)?parameters|(zeros|ones|full)like)$")
_ONE_OPERATION = re.compile(
    r"(abs|pow|square|sqrt|exp|log|sigmoid|tanh|(log)?softmax|clamp|clip|relu|float|contiguous|add|sub|mul|div|neg)$"
)


class _Holds(enum.IntEnum):
    """What an expression has of the models' output."""

    NOTHING = 0
    NUMBER = 1
    TENSOR = 2


class StepReader:
    """`own` are the variables of the probed model, and `others` those of further models."""

    def __init__(self, variables: Variables, own: set[Value], others: set[Value], step: ast.AST, scope: Scope) -> None:
        self._variables, self._own, self._others, self._step, self._scope = variables, own, others, step, scope
        self._known: dict[ast.AST, _Holds] = {}
        self._operations: list[ast.expr] = []
        self._costly: list[ast.expr] = []

    def follow(self, backward: ast.Call) -> bool:
        """Read the loss back from here, before anything else is asked. Returns whether that led to a model."""
        return bool(self._most([backward.func, *backward.args[:1]], self._scope))

    def costly_loss(self) -> ast.expr | None:
        """The part of the loss that does more than a standard one."""
        too_many = self._operations[_MAX_PLAIN_OPERATIONS:]
        return next(iter(self._costly or too_many[-1:]), None)

    def further_passes(self) -> list[ast.Call]:
        """The calls of the model after the first. One in an inner loop is its own second."""
        body = self._step.body  # type: ignore[attr-defined]
        return list(dict.fromkeys(self._passes(body, self._scope, frozenset([self._scope]))[1:]))

    def _passes(self, nodes: Iterable[ast.AST], scope: Scope, inside: frozenset[Scope]) -> list[ast.Call]:
        found: list[ast.Call] = []
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda) or self._is_validation(node):
                continue
            if isinstance(node, ast.If | ast.IfExp):
                branches = [each if isinstance(each, list) else [each] for each in (node.body, node.orelse)]
                longest = max((self._passes(each, scope, inside) for each in branches), key=len)
                found += longest
                continue
            found += self._passes(ast.iter_child_nodes(node), scope, inside) * (2 if isinstance(node, LOOPS) else 1)
            if not isinstance(node, ast.Call):
                continue
            if self._calls(node, scope, self._own):
                found.append(node)
            elif (function := self._variables.function_of(node, scope)) and function not in inside:
                found += (
                    [] if self._is_validation(function) else self._passes(function.body, function, inside | {function})
                )
        return found

    def _is_validation(self, node: ast.AST) -> bool:
        """Without gradients and with no part in the loss, it takes less than training does."""
        contexts = [each.context_expr for each in node.items] if isinstance(node, ast.With) else []
        is_without_grad = _is_without_grad([*contexts, *getattr(node, "decorator_list", ())])
        return is_without_grad and not any(each in self._known for each in calls_in(node))

    def _calls(self, call: ast.Call, scope: Scope, models: set[Value]) -> bool:
        callee = call.func.value if isinstance(call.func, ast.Attribute) and call.func.attr == "forward" else call.func
        return bool(self._variables.origins(callee, scope) & models)

    def _most(self, nodes: Iterable[ast.AST], scope: Scope) -> _Holds:
        return max([self._holds(each, scope) for each in nodes], default=_Holds.NOTHING)

    def _holds(self, node: ast.AST, scope: Scope) -> _Holds:
        if node not in self._known:
            self._known[node] = _Holds.NOTHING  # for `x = f(x)`
            self._known[node] = self._read(node, scope)
        return self._known[node]

    def _read(self, node: ast.AST, scope: Scope) -> _Holds:
        if isinstance(node, ast.Call):
            return self._read_call(node, scope)
        if isinstance(node, ast.Name):
            is_model = self._variables.origins(node, scope) & (self._own | self._others)
            values = [] if is_model else self._variables.values_of(node, scope)
            values = [each for each in values if each.scope is not scope or _is_before(each, node)] or values
            in_step = [each for each in values if self._step in self._variables.around(each.expression)]
            return max([self._holds(each.expression, each.scope) for each in in_step or values], default=_Holds.NOTHING)
        holds = self._most(ast.iter_child_nodes(node), scope)
        match node:
            case ast.Attribute(attr=name) if _NO_TENSOR.match(name):
                return _Holds.NOTHING
            case ast.Attribute(attr="loss") | ast.Subscript(slice=ast.Constant(value="loss")):
                return min(holds, _Holds.NUMBER)
            case ast.BinOp(op=operator) if holds is _Holds.TENSOR and not _is_about_losses(node):
                (self._costly if isinstance(operator, ast.MatMult) else self._operations).append(node)
        return holds

    def _read_call(self, call: ast.Call, scope: Scope) -> _Holds:
        name = self._name_of(call, scope)
        if _NO_TENSOR.match(name):
            return _Holds.NOTHING
        holds = self._most([call.func, *arguments_of(call)], scope)
        if self._calls(call, scope, self._own | self._others):
            return _Holds.TENSOR
        if function := self._variables.function_of(call, scope):
            return self._read_function(call, function, holds, scope)
        if self._is_given_model(call, scope):
            self._costly.append(call)
            return _Holds.NUMBER
        if holds is not _Holds.TENSOR or _FREE.match(name) or _is_about_losses(call):
            return holds
        is_plain = _PLAIN_LOSS.match(name) or _REDUCTION.match(name) or _ONE_OPERATION.match(name)
        (self._operations if is_plain else self._costly).append(call)
        has_axis = call.keywords or any(isinstance(each, ast.Constant | ast.UnaryOp | ast.Tuple) for each in call.args)
        return _Holds.NUMBER if _PLAIN_LOSS.match(name) or (_REDUCTION.match(name) and not has_axis) else holds

    def _read_function(self, call: ast.Call, function: ast.FunctionDef, given: _Holds, scope: Scope) -> _Holds:
        """The call stands for whatever in the function is costly."""
        costly, operations = len(self._costly), len(self._operations)
        holds = self._most((each for each in own_nodes(function) if isinstance(each, ast.Return)), function)
        is_method = isinstance(call.func, ast.Attribute) and self._variables.origins(call.func.value, scope) & self._own
        is_costly = self._costly[costly:] or is_method or (given is _Holds.TENSOR and _has_loop(function))
        self._operations[operations:] = [call] * (len(self._operations) - operations)
        self._costly[costly:] = [call] if is_costly else []
        return holds

    def _is_given_model(self, call: ast.Call, scope: Scope) -> bool:
        """As in `diffusion.loss(model, x)` or `model.encode(x)`, which run it in a way of their own."""
        owner = call.func.value if isinstance(call.func, ast.Attribute) else call.func
        return any(self._variables.origins(each, scope) & self._own for each in (owner, *arguments_of(call)))

    def _name_of(self, call: ast.Call, scope: Scope) -> str:
        """For `criterion(...)`, the name of what it was made from."""
        makers = [
            unwrapped(each) for each in (call.func, *(v.expression for v in self._variables.origins(call.func, scope)))
        ]
        named = [each.func if isinstance(each, ast.Call) else each for each in makers[1:] or makers]
        names = sorted(ast.unparse(each).rpartition(".")[2].replace("_", "").lower() for each in named)
        return next((each for each in names if not _PLAIN_LOSS.match(each)), names[0]) or called_name(call)


def _is_before(value: Value, use: ast.Name) -> bool:
    return value.expression.lineno <= use.lineno


def _is_about_losses(node: ast.expr) -> bool:
    """As `loss / steps` or `scaler.scale(loss)` is, where the model itself returned the loss."""
    operands = arguments_of(node) if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return any(isinstance(each, ast.Name) and "loss" in each.id.lower() for each in operands)


def _is_without_grad(expressions: Iterable[ast.expr]) -> bool:
    return any(re.search("no_grad|inference_mode", ast.unparse(each)) for each in expressions)


def _has_loop(node: ast.AST) -> bool:
    return any(isinstance(each, ast.For | ast.While) for each in ast.walk(node))
