"""The ways through a training loop's body. It has one for each branch with a backward, as under `if scaler:`."""

import ast
from typing import NamedTuple

from oomdoc.editing.python_file import PythonFile, last_name, mentions
from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.scripts.context import ScriptContext
from oomdoc.fixes.scripts.loop_effects import variables_set_by
from oomdoc.fixes.scripts.training_step import Backward, Step, backward_at, backward_in, innermost, only_step

_COUNTERS = ("range", "trange", "count")
_NOT_ONE_BACKWARD = "its loop has not just one backward before the step"


class Way(NamedTuple):
    """The statements of a loop that run with one backward, in their order."""

    file: PythonFile
    loop: ast.For | ast.While
    tests: list[ast.expr]  # of the `if` statements that lead to the backward
    loss: ast.expr
    forward: list[ast.stmt]  # up to the backward, and with it
    rest: list[ast.stmt]
    step: ast.stmt  # the one of `rest` that is the optimizer's step, or has it
    zeroings: list[ast.stmt]

    @property
    def takes_batches(self) -> bool:
        """Whether it goes through a loader. Otherwise it counts steps, and its body gets a batch for each."""
        return isinstance(self.loop, ast.For) and last_name(self.loop.iter) not in _COUNTERS

    @property
    def variables_of_batch(self) -> set[str]:
        target = [self.loop.target] if isinstance(self.loop, ast.For) else []
        return variables_set_by([*target, *self.forward])


def ways_through_loop(script: ScriptContext) -> list[Way]:
    """The way that the job took, and then those of the other branches."""
    step = only_step(script.sites, script.code)
    backwards = [backward_at(stack, script.code) for stack in innermost(script.sites.backwards)]
    if len(backwards) != 1 or backwards[0].file is not step.file:
        raise NoSafeRewrite(_NOT_ONE_BACKWARD)
    taken = _way_through(backwards[0], step)
    if taken.step not in step.file.ancestors(step.statement):
        raise NoSafeRewrite(_NOT_ONE_BACKWARD)
    calls = (node for node in ast.walk(taken.loop) if isinstance(node, ast.Call) and last_name(node) == "backward")
    others = [backward_in(step.file, call) for call in calls]
    ways = [taken, *(_way_through(other, step) for other in others if other != backwards[0])]
    for way in ways:
        has_second_backward = any(mentions(one, "backward") for one in [*way.forward[:-1], *way.rest])
        if has_second_backward or way.loop is not taken.loop:
            raise NoSafeRewrite(_NOT_ONE_BACKWARD)
    return ways


def _way_through(backward: Backward, step: Step) -> Way:
    file, statement = backward.file, backward.statement
    forward: list[ast.stmt] = [statement]
    rest: list[ast.stmt] = []
    tests: list[ast.expr] = []
    while True:  # outwards, to the loop
        block, around = file.block_of(statement), file.parent_of(statement)
        forward = [*block[: block.index(statement)], *forward]
        rest += block[block.index(statement) + 1 :]
        if isinstance(around, ast.For | ast.While):
            break
        if not isinstance(around, ast.If | ast.With):
            raise NoSafeRewrite("its step is not in the loop's own body")
        if isinstance(around, ast.If):
            tests.append(around.test)
        statement = around
    stepping = [one for one in rest if _has_step_of(step.optimizer, one, file)]
    if len(stepping) != 1:
        raise NoSafeRewrite(_NOT_ONE_BACKWARD)
    zeroings = [one for one in [*forward, *rest] if isinstance(one, ast.Expr) and mentions(one, "zero_grad")]
    if not zeroings:
        raise NoSafeRewrite("its loop does not call zero_grad() itself")
    return Way(file, around, tests, backward.loss, forward, rest, stepping[0], list(zeroings))


def _has_step_of(optimizer: str, statement: ast.stmt, file: PythonFile) -> bool:
    """Whether it has `optimizer.step()` or `scaler.step(optimizer)`."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr="step"), args=arguments):
                if optimizer in map(file.code_of, [owner, *arguments]):
                    return True
    return False
