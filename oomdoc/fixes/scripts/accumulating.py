"""Rewrite a script's loop so that its optimizer steps once in several batches."""

import ast
import itertools
from collections.abc import Iterator

from oomdoc.editing.python_file import PythonFile, keyword_of, last_name, mentions, names_in
from oomdoc.editing.rewrites import HERE, NoSafeRewrite, Rewrite
from oomdoc.fixes.scripts.context import ScriptContext
from oomdoc.fixes.scripts.loop_effects import carried_state, other_effects, variables_read_by, variables_set_by
from oomdoc.fixes.scripts.loop_ways import Way, ways_through_loop
from oomdoc.fixes.scripts.training_step import READS_GRADIENTS, backward_at, innermost, is_in

_WRAPS_LOADER = ("enumerate", "tqdm", "track", "iter")


def accumulating(script: ScriptContext, parts: int, divides_loss: bool) -> Iterator[Rewrite]:
    """A loss that is a mean has to be divided, and one that is a sum must not be.

    Each way through the loop is rewritten, so that the script stays right when it is run with other flags.
    """
    ways = ways_through_loop(script)
    if len({tuple(_shared_with_step(way, ways)) for way in ways}) > 1:
        raise NoSafeRewrite("the branches of its loop do different things with the batch")
    rewrites = (rewrite for way in ways for rewrite in _rewrites_of(way, script, parts, divides_loss))
    yield from dict.fromkeys(rewrites)  # what the ways share is rewritten once


def _shared_with_step(way: Way, ways: list[Way]) -> list[ast.stmt]:
    return [statement for statement in _with_step(way) if all(statement in other.rest for other in ways)]


def _rewrites_of(way: Way, script: ScriptContext, parts: int, divides_loss: bool) -> Iterator[Rewrite]:
    file = way.file
    if divides_loss:
        is_argument = isinstance(file.parent_of(way.loss), ast.Call)
        yield file.substitute(way.loss, f"{HERE} / {parts}" if is_argument else f"({HERE} / {parts})")
    if way.takes_batches:
        yield from _every_few_batches(way, parts)
        return
    if way.forward[-1] not in way.loop.body:
        raise NoSafeRewrite("its backward is not in the loop's own body")
    counters = names_in(way.loop.target if isinstance(way.loop, ast.For) else way.loop.test)
    if any(counters & names_in(statement) or _leaves_loop(statement) for statement in way.forward):
        raise NoSafeRewrite("its batches depend on the loop's counter")
    if not any(is_in(file, statement, script.sites.forwards) for statement in way.forward):
        raise NoSafeRewrite("its forward pass is outside the loop")
    early = [statement for statement in way.zeroings if statement in way.forward]
    yield from map(file.remove, early)
    lines = [*map(file.code_of, early), f"for {file.free_name('micro_batch')} in range({parts}):", f"    {HERE}"]
    yield file.surround(way.forward[0], way.forward[-1], "\n".join(lines))


def effects_of_each_batch(script: ScriptContext, is_rewritten: bool) -> Iterator[str]:
    """What else the script's own loop does for each micro-batch, in words. A framework's loop has nothing."""
    if is_rewritten:
        way = ways_through_loop(script)[0]
        rest = [statement for statement in way.rest if statement not in _with_step(way) and way.takes_batches]
        yield from _effects(way.file, way.loop, way.forward, rest)
        for test in way.tests:
            if way.variables_of_batch & variables_read_by([test]):
                yield f"line {test.lineno} may skip a micro-batch"
        return
    for stack in innermost(script.sites.backwards):
        try:
            file, statement, _ = backward_at(stack, script.code)
        except NoSafeRewrite:
            continue
        *inside, around = _up_to_loop(file, statement)
        block = file.block_of(inside[-1])  # type: ignore[arg-type]
        end = block.index(inside[-1]) + 1  # type: ignore[arg-type]
        rest = [one for one in block[end:] if not is_in(file, one, script.sites.steps)]
        yield from _effects(file, around, block[:end], rest)


def _effects(file: PythonFile, loop: ast.AST, forward: list[ast.stmt], rest: list[ast.stmt]) -> Iterator[str]:
    if carried := carried_state(forward, rest, getattr(loop, "target", None)):
        yield f"`{carried[0]}` is carried from one micro-batch to the next"
    elif lines := other_effects(file, [*forward, *rest]):
        yield f"line {lines[0]} runs for each micro-batch"


def _up_to_loop(file: PythonFile, statement: ast.stmt) -> Iterator[ast.AST]:
    """The statement and those around it, up to the nearest loop or else the function."""
    for node in file.ancestors(statement):
        yield node
        if isinstance(node, ast.For | ast.While):
            return


def _with_step(way: Way) -> list[ast.stmt]:
    """The statements after the backward that belong to the step.

    They are those that read nothing of the batch: clipping, a schedule, an average, a count of steps. A block that is
    run every so many steps goes with that count, whatever it reads.
    """
    of_batch = way.variables_of_batch
    belonging: list[ast.stmt] = []
    for statement in way.rest:
        is_schedule = isinstance(statement, ast.Expr) and last_name(statement.value) in ("step", "step_update")
        tested = variables_read_by([ast.Expr(statement.test)]) if isinstance(statement, ast.If) else set()
        is_by_count = bool(tested & variables_set_by(belonging)) and not tested & of_batch
        if is_schedule or is_by_count or not of_batch & variables_read_by([statement]):
            belonging.append(statement)
        else:
            of_batch |= variables_set_by([statement])
    if way.step not in belonging:
        raise NoSafeRewrite("whether it steps depends on the batch")
    return belonging


def _every_few_batches(way: Way, parts: int) -> Iterator[Rewrite]:
    """Put what belongs to the step under a test of the count of batches."""
    file, with_step = way.file, _with_step(way)
    assert isinstance(way.loop, ast.For)
    each_batch = [statement for statement in way.rest if statement not in with_step]
    if any(mentions(statement, READS_GRADIENTS) for statement in each_batch):
        raise NoSafeRewrite("it reads the gradients together with the batch")
    if variables_read_by(each_batch) & (variables_set_by(with_step) - variables_read_by(with_step)):
        raise NoSafeRewrite("it uses in each batch what its step sets")
    count, rewrites = _count_of_batches(file, way.loop)
    yield from rewrites
    test = f"({count}) % {parts} == 0" if " " in count else f"{count} % {parts} == 0"
    if loader := _loader_in(way.loop.iter):
        test += f" or {count} == len({file.code_of(loader)})"
    early = [statement for statement in way.zeroings if statement not in with_step]
    yield from map(file.remove, early)
    # The gradients are cleared once nothing reads them any more, and before the loop may be left.
    last_use = [one for one in with_step if one is way.step or mentions(one, READS_GRADIENTS)][-1]
    yield from (file.after(last_use, file.code_of(statement)) for statement in early)
    for (belongs, _), neighbours in itertools.groupby(way.rest, lambda one: (one in with_step, file.block_of(one))):
        run = list(neighbours)
        if belongs:
            yield file.surround(run[0], run[-1], f"if {test}:\n    {HERE}")


def _count_of_batches(file: PythonFile, loop: ast.For) -> tuple[str, list[Rewrite]]:
    """Code for how many batches the loop has taken, with this one, and what the loop needs for that."""
    match loop.target, loop.iter:
        case ast.Tuple(elts=[ast.Name(id=index), _]), ast.Call(func=ast.Name(id="enumerate")) as call:
            start = call.args[1] if len(call.args) > 1 else keyword_of(call, "start")
            first = file.code_of(start) if start else "0"
            if first in ("0", "1") and index not in variables_set_by(loop.body):
                return index if first == "1" else f"{index} + 1", []
    count = file.free_name("count", "batch_count")
    counting = file.substitute(loop.iter, f"enumerate({HERE}, 1)")
    return count, [file.substitute(loop.target, f"{count}, {HERE}"), counting]


def _loader_in(iterable: ast.expr) -> ast.expr | None:
    """The loader, if it has a name by which to ask for its length."""
    if isinstance(iterable, ast.Call) and last_name(iterable) in _WRAPS_LOADER and iterable.args:
        return _loader_in(iterable.args[0])
    return None if any(isinstance(node, ast.Call) for node in ast.walk(iterable)) else iterable


def _leaves_loop(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
