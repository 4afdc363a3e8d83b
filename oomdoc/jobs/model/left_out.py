"""What a file's own training does that `probe` does not run. Any of it makes the figure a lower bound."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from oomdoc.jobs.model.libraries.lightning import is_lightning
from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.discovery import USUAL_NAMES, Finder, Found
from oomdoc.jobs.model.loading.importing import Source
from oomdoc.jobs.model.loading.scripts import Scope, chained_calls
from oomdoc.jobs.model.own_step import StepReader
from oomdoc.jobs.model.variables import Value, Variables, arguments_of, called_name, calls_in, unwrapped
from oomdoc.record.schema import LeftOut
from oomdoc.system import frames

_COPIES = re.compile(r"deepcopy|clone|(?<![a-z])ema|Ema|EMA|Averag|[sS]wa|SWA")
_AVERAGING_CALLBACKS = re.compile(r"\w*WeightAveraging$|EMA")
_ONLY_OF_MODELS = ("eval", "parameters", "named_parameters")
_PLACING = ("to", "cuda", "prepare")
_HOST_IS_FULL = re.compile("can't allocate memory|not enough memory|Unable to allocate")
_CODE_CHARACTERS = 44


def find_left_out(source: Source, found: Found, has_loss_hook: bool, model: nn.Module) -> list[LeftOut]:
    if not re.search(r"\b(backward|\w*train\w*|fi(t|ne_tune)\w*)\(", ast.unparse(source.tree)):
        return []
    reader = _Reader(source, found, model, has_loss_hook)
    file = frames.shown_path(str(source.module.__file__))
    items = {LeftOut(kind, what, file, node.lineno) for kind, what, node in reader.items()}  # type: ignore[attr-defined]
    return sorted(items, key=lambda each: (each.line, each.what))


class _Reader:
    def __init__(self, source: Source, found: Found, model: nn.Module, has_loss_hook: bool) -> None:
        self._source, self._model, self._finder = source, model, Finder(source, "")
        self._variables = variables = Variables(source.tree)
        self._loss_hooks = [each for each in variables.scopes if has_loss_hook and _name(each) == "compute_loss"]
        self._calls = [(scope, call) for scope in variables.scopes for call in calls_in(scope)]
        self._made = [each for each in variables.assigned if isinstance(unwrapped(each.expression), ast.Call)]
        self._own = self._variables_of(found)

    def items(self) -> Iterator[tuple[str, str, ast.AST]]:
        for statement, error in self._source.skipped:
            if isinstance(error, MemoryError) or _HOST_IS_FULL.search(str(error)):
                yield "line", "a line that ran out of the host's memory", statement
        backwards = [(scope, call) for scope, call in self._calls if self._is_backward_of_a_loop(call, scope)]
        elsewhere = [(scope, call) for scope, call in self._calls if self._trains_elsewhere(call, scope)]
        if not backwards and not elsewhere:
            return
        beside = self._made_before_training([*backwards, *elsewhere])
        copies = {each for each in beside if self._is_copy(each)}
        others = {each for each in beside - copies - self._parts() if self._is_model(each)}
        in_hook = {each for hook in self._loss_hooks for each in self._variables.mentioned(hook, hook)}
        yield from (("copy", f"a copy of the weights, {each.name}", each.expression) for each in copies - in_hook)
        yield from (("model", f"a second model, {each.name}", each.expression) for each in others - in_hook)
        if is_lightning(self._model):  # its own step was run
            averagers = (call for _, call in self._calls if _AVERAGING_CALLBACKS.match(called_name(call)))
            yield from (("copy", f"a copy of the weights, by {called_name(call)}", call) for call in averagers)
        elif not self._loss_hooks:
            yield from (("loop", f"the loop in {_code(call.func)}()", call) for _, call in elsewhere)
            for scope, call in backwards:
                yield from self._in_step(call, scope, others | copies)

    def _in_step(self, backward: ast.Call, scope: Scope, others: set[Value]) -> Iterator[tuple[str, str, ast.AST]]:
        kind = self._variables.class_of(scope)
        if kind and kind.name == type(self._model).__name__:
            yield "loop", f"the loop in {kind.name}.{_name(scope)}()", scope
            return
        reader = StepReader(self._variables, self._own, others, self._loop_around(backward) or scope, scope)
        if not reader.follow(backward):
            yield "loss", "its loss, which could not be traced back to the model", backward
        if loss := reader.costly_loss():
            yield "loss", f"its loss, {_code(loss)}", loss
        for call in reader.further_passes():
            yield "forward", f"a further forward pass, {_code(call)}", call

    def _variables_of(self, found: Found) -> set[Value]:
        """Those that hold the probed model. Each branch of an `if` may give the same name a model."""
        names = {found.name, type(self._model).__name__}
        tests: list[Callable[[Value], Any]] = [
            lambda each: found.site and each.scope is found.site.scope and each.name == found.site.variable,
            lambda each: each.name == found.name,
            lambda each: ast.unparse(_maker(each)) in names,
            lambda each: each.name.removeprefix("self.") in USUAL_NAMES,
        ]
        first = next((each for test in tests for each in self._made if test(each)), None)
        return {each for each in self._made if first and (each.name, each.scope) == (first.name, first.scope)}

    def _parts(self) -> set[Value]:
        """The model, and what it is made of: `backbone` in `Net(backbone)`, or `head` in `model.fc = head`."""
        prefixes = tuple(f"{each.name}." for each in self._own)
        waiting = [*self._own, *(each for each in self._variables.assigned if each.name.startswith(prefixes))]
        parts: set[Value] = set()
        while waiting:
            if (value := waiting.pop()) not in parts:
                parts.add(value)
                waiting += self._variables.mentioned(value.expression, value.scope)
        return parts

    def _loop_around(self, node: ast.AST) -> ast.AST | None:
        around = (each for each in self._variables.around(node) if isinstance(each, ast.For | ast.While | Scope))
        return nearest if isinstance(nearest := next(around), ast.For | ast.While) else None

    def _is_backward_of_a_loop(self, call: ast.Call, scope: Scope) -> bool:
        """Not a lone one that tries the model out, or one that is part of a layer."""
        if called_name(call) != "backward" or _name(scope) in ("forward", "backward", "training_step"):
            return False
        is_called_in_a_loop = any(self._loop_around(each) for _, each in self._variables.callers.get(scope, ()))
        steps = scope is not self._source.tree and any(called_name(each) == "step" for each in calls_in(scope))
        return bool(self._loop_around(call) or is_called_in_a_loop or steps)

    def _trains_elsewhere(self, call: ast.Call, scope: Scope) -> bool:
        """As `trainer.train()` does, or a `train_one_epoch(model, ...)` from another file."""
        is_named_so = re.match(r"(\w+_)?(train|fit)(_\w*(epoch|model|loop|step)\w*)?$", called_name(call))
        is_known = scripts.is_training_call(call) and called_name(call) != "backward"
        if not (is_known or is_named_so):
            return False
        if function := self._variables.function_of(call, scope):
            is_models = self._variables.mentioned(call.func, scope) & self._own
            return bool(is_known and is_models) and not any(
                called_name(each) == "backward" for each in calls_in(function)
            )
        given = {each for part in arguments_of(call) for each in self._variables.mentioned(part, scope)}
        if not is_known:
            return bool(given & self._own)
        owners = self._variables.mentioned(call.func, scope)
        held = {each for owner in owners for each in self._variables.mentioned(owner.expression, owner.scope)}
        return bool((given | owners | held) & self._own or re.search("(?i)trainer|learn", ast.unparse(call.func)))

    def _made_before_training(self, trainings: list[tuple[Scope, ast.Call]]) -> set[Value]:
        """The variables that are alive while it trains: those of the functions on the way there."""
        last_lines: dict[Scope, int] = {self._source.tree: 0}
        waiting, seen = list(trainings), set()
        while waiting:
            scope, call = waiting.pop()
            if call not in seen:
                seen.add(call)
                loops = (each for each in self._variables.around(call) if isinstance(each, ast.For | ast.While))
                last_lines[scope] = max(last_lines.get(scope, 0), *(each.end_lineno or 0 for each in (call, *loops)))
                waiting += self._variables.callers.get(scope, ())
        classes = {self._variables.class_of(scope) for scope in last_lines} - {None}
        classes = {each for each in classes if each and each.name != type(self._model).__name__}

        def is_alive(value: Value) -> bool:
            if value.name.startswith("self."):
                return self._variables.class_of(value.scope) in classes
            last_line = last_lines.get(value.scope)
            return last_line is not None and "." not in value.name and value.expression.lineno <= (last_line or 1 << 30)

        return set(filter(is_alive, self._variables.assigned)) - self._own

    def _is_copy(self, value: Value) -> bool:
        made = unwrapped(value.expression)
        if not isinstance(made, ast.Call | ast.DictComp | ast.ListComp) or re.search(
            r"\bcpu\b", ast.unparse(value.expression)
        ):
            return False
        calls = (
            [made] if isinstance(made, ast.Call) else [each for each in ast.walk(made) if isinstance(each, ast.Call)]
        )
        if not any(_COPIES.search(called_name(each)) for each in calls):
            return False
        sources = arguments_of(made) if isinstance(made, ast.Call) else [each.iter for each in made.generators]
        return any(self._variables.origins(_owner_of_weights(each), value.scope) & self._own for each in sources)

    def _is_model(self, value: Value) -> bool:
        if value not in self._made:
            return False
        built = self._source.namespace.get(value.name) if value.scope is self._source.tree else None
        if isinstance(built, nn.Module):
            return bool(set(map(id, built.parameters())) - set(map(id, self._model.parameters())))
        uses = set(map(called_name, chained_calls(value.expression)))
        for scope, call in self._calls:
            if called_name(call) in (*_ONLY_OF_MODELS, *_PLACING) and isinstance(call.func, ast.Attribute):
                subjects = call.args if called_name(call) == "prepare" else [call.func.value]
                uses |= {called_name(call) for each in subjects if value in self._variables.origins(each, scope)}
        if uses & set(_ONLY_OF_MODELS):
            return True
        kind = scripts.resolve(_maker(value), self._source.namespace)
        is_plain_layer = getattr(kind, "__module__", "").startswith("torch.nn.") and kind is not nn.Sequential
        has_weights = not is_plain_layer or hasattr(kind, "reset_parameters")
        return bool(uses & set(_PLACING)) and has_weights and self._finder.makes_a_model(_maker(value))


def _maker(value: Value) -> ast.expr:
    return unwrapped(value.expression).func  # type: ignore[attr-defined]


def _owner_of_weights(node: ast.expr) -> ast.expr:
    """`model` for `model.state_dict().items()`."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if re.search(
            "parameters|state_dict|items|values", name
        ):
            return _owner_of_weights(owner)
    return node


def _name(scope: Scope) -> str:
    return getattr(scope, "name", "")


def _code(node: ast.expr) -> str:
    code = ast.unparse(node)
    if len(code) > _CODE_CHARACTERS and isinstance(node, ast.Call):
        code = f"{ast.unparse(node.func)}(…)"
    return code if len(code) <= _CODE_CHARACTERS else code[: _CODE_CHARACTERS - 1] + "…"
