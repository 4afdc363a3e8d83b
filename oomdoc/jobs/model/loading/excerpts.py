"""Run only those lines of a script that build its model or optimizer, wherever in the script they are."""

import ast
import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.importing import Source
from oomdoc.jobs.model.loading.sandbox import TrainingStarted
from oomdoc.watcher.failures import out_of_memory_in

_MAX_CALLERS = 3  # through which an argument is traced back. A judgement, which also ends any recursion
_ONLY_PLACES = re.compile(r"^(\w+) = (\1\.(to|cuda)\(|[\w.]*(DataParallel|DDP|compile|prepare)\(\1\b)")
_OVERRIDES = "_oomdoc_overrides"


@dataclass(frozen=True)
class Site:
    """A call in the file, outside its classes."""

    scope: scripts.Scope
    call: ast.Call
    variable: str | None  # what the result is assigned to


def sites(source: Source) -> Iterator[Site]:
    scopes: list[scripts.Scope] = [
        statement for statement in source.tree.body if isinstance(statement, ast.FunctionDef)
    ]
    for scope in [source.tree, *scopes]:
        nodes = list(scripts.own_nodes(scope))
        variables: dict[ast.AST, str] = {}
        for node in nodes:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                for call in scripts.chained_calls(node.value):
                    variables[call] = node.targets[0].id
        yield from (Site(scope, node, variables.get(node)) for node in nodes if isinstance(node, ast.Call))


def build_as_at(source: Source, site: Site, overrides: dict[str, Any]) -> Any:
    """Build what the site makes, with some of its arguments replaced, as it is when training starts."""
    call = site.call
    original = copy.copy(site.call)
    if overrides:
        order = list(inspect.signature(scripts.resolve(call.func, source.namespace)).parameters)
        first = min((order.index(name) for name in overrides if name in order), default=len(call.args))
        named = [*map(ast.keyword, order[first:], call.args[first:]), *call.keywords]
        call.args = call.args[:first]
        call.keywords = [keyword for keyword in named if keyword.arg not in overrides]
        call.keywords.append(ast.keyword(None, ast.Name(_OVERRIDES, ast.Load())))
    try:
        source.namespace[_OVERRIDES] = overrides
        if not site.variable:
            return _evaluate(source, site.scope, call, call.lineno)
        calls = (node for node in scripts.own_nodes(site.scope) if isinstance(node, ast.Call))
        starts = [node.lineno for node in calls if scripts.calls_training(node, source.trainers)]
        before = min((line for line in starts if line > call.lineno), default=call.lineno + 1)
        return _evaluate(source, site.scope, ast.Name(site.variable, ast.Load()), before, again=site.variable)
    finally:
        call.args, call.keywords = original.args, original.keywords


def script_optimizer(source: Source) -> Callable[[nn.Module], torch.optim.Optimizer] | None:
    """If the script makes one optimizer, a function that makes the same for a model."""
    found = [(site, scripts.resolve(site.call.func, source.namespace)) for site in sites(source)]
    found = [(site, kind) for site, kind in found if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)]
    if len(found) != 1 or found[0][1] is torch.optim.LBFGS:
        return None
    ((site, kind),) = found
    named = dict(zip(list(inspect.signature(kind).parameters)[1:], site.call.args[1:], strict=False))
    named |= {keyword.arg: keyword.value for keyword in site.call.keywords if keyword.arg and keyword.arg != "params"}
    settings = {}
    for name, value in named.items():
        with contextlib.suppress(Exception):
            settings[name] = _evaluate(source, site.scope, value, site.call.lineno)
    if any(settings.get(name) is None for name in named.keys() & {"momentum", "amsgrad"}):
        return None  # these change its state
    settings = {name: value for name, value in settings.items() if value is not None}
    return lambda model: kind([weight for weight in model.parameters() if weight.requires_grad], **settings)


def _evaluate(
    source: Source, scope: scripts.Scope, expression: ast.expr, before: int, again: str = "", depth: int = 0
) -> Any:
    """Evaluate an expression, after running the lines above line `before` that it depends on.

    `again` is a variable to make anew, even if importing the file has made it. `depth` counts the callers through which
    an argument has been traced.
    """
    variables = dict(source.namespace)
    errors = []
    variables.pop(again, None)

    def run(statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                exec(source.compiled(ast.Module([statement], []), "exec"), variables)
            except (Exception, SystemExit, TrainingStarted) as error:
                if out_of_memory_in(error):
                    raise
                errors.append(error)
                # A later line may do without it, but not if it was to change the model.
                if again in scripts.assigned_in(statement) and not _ONLY_PLACES.search(ast.unparse(statement)):
                    variables.pop(again, None)

    names = scripts.names_in(expression)
    modules = {name for name, value in variables.items() if inspect.ismodule(value)}
    local: list[ast.stmt] = []
    if isinstance(scope, ast.FunctionDef):
        earlier = [
            statement for statement in scripts.statements_of(scope, source.trainers) if statement.lineno < before
        ]
        local, names = scripts.needed_for(names, earlier, modules)
        for name, (caller, value, line) in _arguments_of(source, scope).items():
            if name in names and depth < _MAX_CALLERS:
                try:
                    variables[name] = _evaluate(source, caller, value, line, depth=depth + 1)
                except Exception as error:
                    if out_of_memory_in(error):
                        raise
    outer = scripts.statements_of(source.tree, source.trainers)
    if scope is source.tree:
        outer = [statement for statement in outer if statement.lineno < before]
        outer = [
            statement for statement in outer if statement not in source.ran or again in scripts.names_in(statement)
        ]
    else:
        outer = [statement for statement in outer if statement not in source.ran]
        local_names = {name for statement in local for name in scripts.assigned_in(statement)}
        names -= local_names | variables.keys()
    run([*scripts.needed_for(names, outer, modules)[0], *local])
    try:
        return eval(source.compiled(ast.Expression(expression), "eval"), variables)
    except NameError as error:
        raise next((earlier for earlier in errors if isinstance(earlier, Exception)), error) from None


def _arguments_of(source: Source, function: ast.FunctionDef) -> dict[str, tuple[scripts.Scope, ast.expr, int]]:
    """For each parameter: the expression that the function's first caller gives it, with that scope and line."""
    names = [parameter.arg for parameter in function.args.args]
    defaults = zip(reversed(names), reversed(function.args.defaults), strict=False)
    found: dict[str, tuple[scripts.Scope, ast.expr, int]]
    found = {name: (source.tree, value, function.lineno) for name, value in defaults}
    for site in [call_site for call_site in sites(source) if ast.unparse(call_site.call.func) == function.name][:1]:
        given = [
            *zip(names, site.call.args, strict=False),
            *((keyword.arg, keyword.value) for keyword in site.call.keywords),
        ]
        found |= {name: (site.scope, value, site.call.lineno + 1) for name, value in given if name}
    return found
