"""Rewrite a script's training step to run under autocast and, for fp16, with its loss scaled."""

import ast
from collections.abc import Iterator

from oomdoc.editing.python_file import PythonFile, last_name, mentions
from oomdoc.editing.rewrites import HERE, NoSafeRewrite, Rewrite
from oomdoc.editing.sites import Stack
from oomdoc.fixes.scripts.context import ScriptContext
from oomdoc.fixes.scripts.training_step import (
    READS_GRADIENTS,
    backward_at,
    innermost,
    is_in,
    only_step,
    statements_around,
)


def autocast(script: ScriptContext, dtype: str) -> Iterator[Rewrite]:
    """Enclose what leads to each backward, from the first call of a model up to the loss."""
    if not script.sites.backwards:
        raise NoSafeRewrite("it has no backward")
    for stack in innermost(script.sites.backwards):
        yield from _forward_pass(stack, script, dtype)


def under_autocast(file: PythonFile, first: ast.stmt, dtype: str) -> tuple[str, tuple[Rewrite, ...]]:
    """The template that puts statements under autocast, and the import that it needs."""
    torch, imports = file.importing("torch", None, first)
    return f'with {torch}.autocast("cuda", dtype={torch}.{dtype}):\n    {HERE}', imports


def _forward_pass(stack: Stack, script: ScriptContext, dtype: str) -> Iterator[Rewrite]:
    sites = script.sites
    for site in stack:
        file = script.code.file_of(site)
        for statement in statements_around(site, file):
            block = file.block_of(statement)
            earlier = block[: block.index(statement)]
            # Autocast keeps its copies of the weights until it ends, so no step may fall inside.
            ends = [index for index, one in enumerate(earlier) if is_in(file, one, (*sites.backwards, *sites.steps))]
            earlier = earlier[max(ends, default=-1) + 1 :]
            first = next((one for one in [*earlier, statement] if is_in(file, one, sites.forwards)), None)
            if not first:
                continue
            template, imports = under_autocast(file, first, dtype)
            yield from imports
            loss = _loss_computed_in(statement, stack, script)
            if loss:
                yield file.hoist(loss, file.free_name("loss", "batch_loss"))
                yield file.surround(first, statement, template, keeps_last_out=True)
            elif first is statement:
                raise NoSafeRewrite("its forward pass and its backward are in one statement")
            else:
                yield file.surround(first, _last_needed(earlier, first), template)
            return
    raise NoSafeRewrite("its forward pass and its backward are not in one block of its own code")


def _loss_computed_in(statement: ast.stmt, stack: Stack, script: ScriptContext) -> ast.expr | None:
    """The loss, if this is the backward's own statement and it calls something to get the loss."""
    try:
        backward = backward_at(stack, script.code)
    except NoSafeRewrite:
        return None
    computes = any(isinstance(node, ast.Call) and last_name(node) != "scale" for node in ast.walk(backward.loss))
    return backward.loss if backward.statement is statement and computes else None


def _last_needed(statements: list[ast.stmt], first: ast.stmt) -> ast.stmt:
    return next(one for one in reversed(statements) if one is first or not mentions(one, "zero_grad"))


def loss_scaling(script: ScriptContext) -> Iterator[Rewrite]:
    """Add a GradScaler, and unscale the gradients before anything clips or reads them."""
    file, step, call, optimizer = only_step(script.sites, script.code)
    if call.args:
        raise NoSafeRewrite("it has a scaler that is switched off")
    scaler = file.free_name("scaler", "grad_scaler")
    block = file.block_of(step)
    start = 0  # in that block, of what follows the last backward
    for stack in innermost(script.sites.backwards):
        backward = backward_at(stack, script.code)
        if backward.file is not file or file.scope_of(backward.statement) is not file.scope_of(step):
            raise NoSafeRewrite("its backward and its step are in different functions")
        yield file.substitute(backward.loss, f"{scaler}.scale({HERE})")
        start = max([start, *(index + 1 for index, one in enumerate(block) if is_in(file, one, [stack[:1]]))])
        _check_gradients_unread(file, backward.statement, block[start] if start < len(block) else step)
    between = block[start : block.index(step)]
    if between:  # any of it may read the gradients, as clipping does
        yield file.before(between[0], f"{scaler}.unscale_({optimizer})")
    yield file.surround(step, step, f"{scaler}.step({optimizer})\n{scaler}.update()")
    torch, imports = file.importing("torch", None, step)
    yield from imports
    yield file.at_top(f"{scaler} = {torch}.amp.GradScaler()", step)


def _check_gradients_unread(file: PythonFile, backward: ast.stmt, unscaled_from: ast.stmt) -> None:
    """Refuse code that reads the gradients while they are still scaled, and may yet be added to."""
    start, end = (backward.lineno, backward.col_offset), (unscaled_from.lineno, unscaled_from.col_offset)
    if start > end:
        raise NoSafeRewrite("its step comes before its backward")
    for node in ast.walk(file.scope_of(backward)):
        is_between = (
            isinstance(node, ast.Expr | ast.Assign | ast.AugAssign) and start < (node.lineno, node.col_offset) < end
        )
        if is_between and mentions(node, READS_GRADIENTS):
            raise NoSafeRewrite("it reads gradients between its backward and its step")
