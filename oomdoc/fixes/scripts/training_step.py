"""The statements of a script's training step: its forward pass, its backward, and its optimizer's step."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oomdoc.editing.python_file import PythonFile, last_name
from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.editing.sites import Site, Stack
from oomdoc.fixes.scripts.users_code import UsersCode
from oomdoc.jobs.command.plan import Sites
from oomdoc.jobs.settings.switches import name_of

READS_GRADIENTS = r"(?!zero_grad|no_grad|requires_grad).*(grad|clip).*"  # names in code that may


class Backward(NamedTuple):
    """A statement that is no more than `loss.backward()` or `accelerator.backward(loss)`."""

    file: PythonFile
    statement: ast.stmt
    loss: ast.expr


class Step(NamedTuple):
    """A statement that is no more than `optimizer.step()` or `scaler.step(optimizer)`."""

    file: PythonFile
    statement: ast.stmt
    call: ast.Call
    optimizer: str


def backward_at(stack: Stack, code: UsersCode) -> Backward:
    return backward_in(*code.call_of(stack, "backward"))


def backward_in(file: PythonFile, call: ast.Call) -> Backward:
    statement = file.parent_of(call)
    if isinstance(statement, ast.Expr) and isinstance(call.func, ast.Attribute) and len(call.args) <= 1:
        is_given_loss = call.args and last_name(call.func.value).lower() in ("accelerator", "fabric", "autograd")
        if is_given_loss or not call.args:
            return Backward(file, statement, call.args[0] if call.args else call.func.value)
    raise NoSafeRewrite("its backward is no plain `loss.backward()`")


def only_step(sites: Sites, code: UsersCode) -> Step:
    """The job's one line that steps an optimizer."""
    if len(sites.optimizers) != 1 or len(innermost(sites.steps)) != 1:
        raise NoSafeRewrite("it has not just one optimizer that steps at one line")
    file, call = code.call_of(sites.steps[0], "step")
    statement = file.parent_of(call)
    if not isinstance(statement, ast.Expr) or not isinstance(call.func, ast.Attribute) or call.keywords:
        raise NoSafeRewrite("its step is no plain `optimizer.step()`")
    if call.args and "scale" not in last_name(call.func.value).lower():
        raise NoSafeRewrite("its optimizer runs the model")
    return Step(file, statement, call, file.code_of(call.args[0] if call.args else call.func.value))


def innermost(stacks: Iterable[Stack]) -> list[Stack]:
    """One stack for each line that is innermost in any."""
    return list({stack[:1]: stack for stack in stacks}.values())


def is_in(file: PythonFile, node: ast.stmt | ast.expr, stacks: Iterable[Stack]) -> bool:
    """Whether this code was running at any of these moments."""
    return any(file.holds(node, site) for stack in stacks for site in stack)


def statements_around(site: Site, file: PythonFile) -> Iterator[ast.stmt]:
    """The statement at a site, and those that it is nested in within its function."""
    *inside, _ = file.ancestors(file.statement_at(site))
    return (node for node in inside if isinstance(node, ast.stmt))


def names_that_space_steps(sites: Sites, code: UsersCode) -> set[str]:
    """The words in the tests around an optimizer's step, and in the loops that have a backward and no step.

    One of them may be the job's own setting for accumulation.
    """
    heads: list[ast.expr] = []
    for stack in (*sites.steps, *sites.backwards):
        for site in stack:
            with contextlib.suppress(NoSafeRewrite):
                file = code.file_of(site)
                for node in statements_around(site, file):
                    if isinstance(node, ast.If) and stack in sites.steps:
                        heads.append(node.test)
                    elif isinstance(node, ast.For) and not is_in(file, node, sites.steps):
                        heads.append(node.iter)
    parts = [part for head in heads for part in ast.walk(head)]
    keys = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return {name_of(word) for word in [*map(last_name, parts), *keys] if word}
