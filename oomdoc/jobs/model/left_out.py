"""What a model's file does that `probe` does not run. Any of it makes the figures a lower bound."""

import ast
import re
from collections.abc import Iterator

from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.importing import Source
from oomdoc.record.schema import LeftOut
from oomdoc.system import frames

_HOST_IS_FULL = re.compile("can't allocate memory|not enough memory|Unable to allocate")
_LOOP_ELSEWHERE = re.compile(r"(.*\.)?(train|fit)(_\w*(epoch|model|loop)\w*)?")  # a function of another file
_PARTS_OF_A_MODEL = ("forward", "backward", "training_step")  # `probe` runs these, whatever they call


def find_left_out(source: Source) -> list[LeftOut]:
    """Find the file's own training loop, which `fit` runs, and the lines that the host had no room for."""
    file = frames.shown_path(str(source.module.__file__))
    left_out = [
        LeftOut("line", "a line that ran out of the host's memory", file, statement.lineno)
        for statement, error in source.skipped
        if isinstance(error, MemoryError) or _HOST_IS_FULL.search(str(error))
    ]
    calls = list(_calls_outside_model(source.tree))
    has_update = any(ast.unparse(call.func).endswith(".step") for call in calls)
    lines = [call.lineno for call in calls if _trains(call, has_update)]
    if lines:
        left_out.append(LeftOut("loop", "the file's own training loop", file, min(lines)))
    return left_out


def _calls_outside_model(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call):
            yield child
        if not (isinstance(child, ast.FunctionDef) and child.name in _PARTS_OF_A_MODEL):
            yield from _calls_outside_model(child)


def _trains(call: ast.Call, has_update: bool) -> bool:
    callee = ast.unparse(call.func)
    if callee.endswith(".backward"):
        return has_update  # without one, the file only tries its model out
    return scripts.is_training_call(call) or bool(_LOOP_ELSEWHERE.fullmatch(callee) and len(call.args) > 1)
