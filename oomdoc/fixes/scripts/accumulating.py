"""Rewrite a script's loop so that its optimizer steps once in several batches."""

import ast
import itertools
from collections.abc import Iterator

from oomdoc.editing.python_file import PythonFile, keyword_of, last_name, mentions, names_in
from oomdoc.editing.rewrites import HERE, NoSafeRewrite, Rewrite
from oomdoc.fixes.scripts.context import ScriptContext
from oomdoc.fixes.scripts.training_step import backward_at, innermost, is_in, only_step

# What belongs to an optimizer's step when it follows one: a schedule's step, a scaler's or an average's update.
_GOES_WITH_STEP = r"step|step_update|update|update_parameters|(.*_)?ema(_.*)?|zero_grad"
_WRAPS_LOADER = ("enumerate", "tqdm", "track", "iter")


def accumulating(script: ScriptContext, parts: int) -> Iterator[Rewrite]:
    """For a loop whose own body has one backward, and then one step."""
    file, step, _, _ = only_step(script.sites, script.code)
    backwards = [backward_at(stack, script.code) for stack in innermost(script.sites.backwards)]
    loop, body = file.parent_of(step), file.block_of(step)
    if len(backwards) != 1 or backwards[0].statement not in body[: body.index(step)]:
        raise NoSafeRewrite("its loop has not just one backward before the step")
    if not isinstance(loop, ast.For | ast.While):
        raise NoSafeRewrite("its step is not in the loop's own body")
    zeroings: list[ast.stmt] = [
        statement for statement in body if isinstance(statement, ast.Expr) and mentions(statement, "zero_grad")
    ]
    if not zeroings:
        raise NoSafeRewrite("its loop does not call zero_grad() itself")
    is_argument = isinstance(file.parent_of(backwards[0].loss), ast.Call)
    yield file.substitute(backwards[0].loss, f"{HERE} / {parts}" if is_argument else f"({HERE} / {parts})")
    after_backward = body.index(backwards[0].statement) + 1
    if isinstance(loop, ast.For) and last_name(loop.iter) not in ("range", "trange", "count"):
        yield from _every_few_batches(file, loop, body[after_backward:], step, zeroings, parts)
        return
    forward = body[:after_backward]
    counters = names_in(loop.target if isinstance(loop, ast.For) else loop.test)
    if any(counters & names_in(statement) for statement in forward) or any(map(_leaves_loop, forward)):
        raise NoSafeRewrite("its batches depend on the loop's counter")
    if not any(is_in(file, statement, script.sites.forwards) for statement in forward):
        raise NoSafeRewrite("its forward pass is outside the loop")
    early = [statement for statement in zeroings if statement in forward]
    yield from map(file.remove, early)
    lines = [*map(file.code_of, early), f"for {file.free_name('micro_batch')} in range({parts}):", f"    {HERE}"]
    yield file.surround(forward[0], forward[-1], "\n".join(lines))


def _every_few_batches(
    file: PythonFile, loop: ast.For, rest: list[ast.stmt], step: ast.stmt, zeroings: list[ast.stmt], parts: int
) -> Iterator[Rewrite]:
    """Put the step under a test of the count of batches. `rest` is what follows the backward."""
    later = rest[rest.index(step) + 1 :]
    with_step = list(itertools.takewhile(_goes_with_step, later))
    if any(map(_goes_with_step, later[len(with_step) :])):
        with_step = later[: max(index for index, one in enumerate(later) if _goes_with_step(one)) + 1]
    enclosed = [*rest[: rest.index(step) + 1], *with_step]
    while not _may_need_gradients(enclosed[0]) and enclosed[0] is not step:
        del enclosed[0]
    if any(isinstance(statement, ast.AugAssign) or mentions(statement, "append") for statement in enclosed):
        raise NoSafeRewrite("it counts batches in the midst of its step")
    count, rewrites = _count_of_batches(file, loop)
    yield from rewrites
    early = [statement for statement in zeroings if statement not in enclosed]
    yield from map(file.remove, early)
    test = f"({count}) % {parts} == 0" if " " in count else f"{count} % {parts} == 0"
    if loader := _loader_in(loop.iter):
        test += f" or {count} == len({file.code_of(loader)})"
    lines = [f"if {test}:", f"    {HERE}"]
    yield file.surround(enclosed[0], enclosed[-1], "\n".join([*lines, *(f"    {file.code_of(one)}" for one in early)]))


def _count_of_batches(file: PythonFile, loop: ast.For) -> tuple[str, list[Rewrite]]:
    """Code for how many batches the loop has taken, with this one, and what the loop needs for that."""
    match loop:
        case ast.For(
            target=ast.Tuple(elts=[ast.Name(id=index), _]), iter=ast.Call(func=ast.Name(id="enumerate")) as call
        ):
            start = call.args[1] if len(call.args) > 1 else keyword_of(call, "start")
            first = file.code_of(start) if start else "0"
            if first in ("0", "1") and not any(_assigns(statement, index) for statement in loop.body):
                return index if first == "1" else f"{index} + 1", []
    count = file.free_name("count", "batch_count")
    return count, [
        file.substitute(loop.target, f"{count}, {HERE}"),
        file.substitute(loop.iter, f"enumerate({HERE}, 1)"),
    ]


def _loader_in(iterable: ast.expr) -> ast.expr | None:
    """The loader, if it has a name by which to ask for its length."""
    if isinstance(iterable, ast.Call) and last_name(iterable) in _WRAPS_LOADER and iterable.args:
        return _loader_in(iterable.args[0])
    return None if any(isinstance(node, ast.Call) for node in ast.walk(iterable)) else iterable


def _goes_with_step(statement: ast.stmt) -> bool:
    """Whether it is a call such as `scheduler.step()`, perhaps under a test. A meter's `update` takes a value."""
    if isinstance(statement, ast.If):
        return all(map(_goes_with_step, [*statement.body, *statement.orelse]))
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return False
    call = statement.value
    if last_name(call) == "update":
        return mentions(call.func, r"(?i).*(scale|ema).*")
    return mentions(call.func, _GOES_WITH_STEP)


def _may_need_gradients(statement: ast.stmt) -> bool:
    """Anything between the backward and the step may, unless it only adds up a figure."""
    return not isinstance(statement, ast.AugAssign) or mentions(statement, ".*grad.*")


def _leaves_loop(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))


def _assigns(statement: ast.stmt, name: str) -> bool:
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return any(node.id == name for node in stored)
