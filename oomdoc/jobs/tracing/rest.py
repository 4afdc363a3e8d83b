"""What a job that was stopped still had before it, by the lines on which its own files stood. Needs no torch."""

import ast
import linecache
from collections.abc import Collection, Iterable, Iterator

from oomdoc.jobs.tracing.gpu_use import GpuUse, described
from oomdoc.record.schema import Unseen
from oomdoc.system import frames
from oomdoc.system.frames import Frame, Place

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def rest_of_job(stack: Iterable[Frame], repeated_loops: Collection[Place] = ()) -> list[Unseen]:
    """The later statements that could use the GPU, and then the loop that was left.

    `stack` runs innermost first, which is the order in which the job would go on. The `repeated_loops` are
    known to have gone round at least once, as the innermost is taken to have.
    """
    later: list[Unseen] = []
    outermost: Unseen | None = None
    has_met_loop = False
    for frame in stack:
        if frame["name"] == "forward":  # the rest of a model is no part of the job in its own right
            later, outermost, has_met_loop = [], None, False
            continue
        if frames.origin_of(frame["filename"]) != frames.USER:
            continue
        file, line = frames.shown_path(frame["filename"]), frame["line"]
        tree = _tree_of(frame["filename"])
        gpu_use = GpuUse(tree)
        blocks = list(_blocks_around(tree.body, line))
        loops = [current for current, _ in blocks if isinstance(current, _LOOPS)]
        # The rest of such a loop's body has run in its earlier rounds, unless a branch says otherwise.
        repeated = [loop for loop in loops if Place(frame["filename"], loop.lineno) in repeated_loops]
        if not has_met_loop:
            repeated += loops[-1:]
        has_met_loop = has_met_loop or bool(loops)
        if repeated:
            blocks = blocks[: [current for current, _ in blocks].index(repeated[0]) + 1]
            later.clear()
        for statements in (following for _, following in reversed(blocks)):
            for statement in statements:
                call = gpu_use.first_in([statement])
                if call:
                    later.append(Unseen(described(call), file, call.lineno))
        if loops:
            outermost = Unseen("the rest of the loop", file, loops[0].lineno)
        outermost = outermost or Unseen("the rest of the call", file, line)
    return [*later, outermost or Unseen("the rest of the job")]


def _tree_of(filename: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # it was changed while the job ran
        return ast.Module([], [])


def _blocks_around(body: list[ast.stmt], line: int) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Each statement of the line's own function that holds it, outermost first, with those that follow that one."""
    found: list[tuple[ast.stmt, list[ast.stmt]]] = []
    blocks = [body]
    while holding := [(block, at) for block in blocks for at, node in enumerate(block) if _holds(node, line)]:
        block, at = holding[0]
        current = block[at]
        found = [] if isinstance(current, _SCOPES) else [*found, (current, block[at + 1 :])]
        handlers = [handler.body for handler in getattr(current, "handlers", ())]
        blocks = [*(getattr(current, name, []) for name in ("body", "orelse", "finalbody")), *handlers]
    return iter(found)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
