"""The request that ended a script, as its traceback and the allocator's history describe it together."""

import ast
import contextlib
import dataclasses
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from oomdoc.system import frames
from oomdoc.system.frames import location
from oomdoc.system.units import Shape
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.request import failed_request
from oomdoc.watcher.attribution.shapes import takes
from oomdoc.watcher.evidence import Request
from oomdoc.watcher.failures import traceback_entries
from oomdoc.watcher.holders import source
from oomdoc.watcher.holders.references import attributes_of, locals_of
from oomdoc.watcher.refusals import Refusal

_MAX_EXPRESSION_CHARACTERS = 70
_INNERMOST_FRAMES = 4
_CHANGES_SHAPE = re.compile(r"linear|conv|mm|matmul|einsum|pool|interpolate|embedding|attention|pad|cat|dist")


def entries_of(error: BaseException | None) -> list[types.TracebackType]:
    """Innermost first, without our own."""
    entries = traceback_entries(error) if error else []
    return [each for each in reversed(entries) if not frames.is_ours(each.tb_frame.f_code.co_filename)]


def fatal_request(history: History, moment: int, error: BaseException, refusal: Refusal | None) -> Request:
    entries = entries_of(error)
    values = [value for each in entries[:_INNERMOST_FRAMES] for value in locals_of(each.tb_frame).values()]
    request = failed_request(history, moment, [tuple(each.shape) for each in values if _is_plain_tensor(each)])
    request = dataclasses.replace(request, place=location(frames.telling_frame(frames.stack_of(error))))
    if refusal and refusal.node:
        name, shapes = refusal.node
        shape = request.shape or _first_that_takes(shapes, request.bytes)
        operation = re.sub(r"Backward\d*$", "", name.rpartition("::")[2])
        return dataclasses.replace(request, operation=f"the backward of {operation}", shape=shape, function=None)
    users = (each for each in entries if frames.origin_of(each.tb_frame.f_code.co_filename) == frames.USER)
    if entry := next(users, None):
        request = _with_expression(request, entry)
    if not request.shape and entries:
        request = dataclasses.replace(request, shape=_first_that_takes(_likely_shapes(entries, request), request.bytes))
    return request


def is_among_its_like(history: History, moment: int) -> bool:
    """Whether tensors of about the size that failed, from the same step, are what filled the card."""
    ledger = history.ledger
    least_bytes, step = ledger.events[moment]["size"] / 2, history.mark_at(moment).step
    alike = (
        block
        for block in ledger.live_at(moment)
        if block.bytes >= least_bytes and history.mark_at(block.born).step == step
        if history.category(block, moment) in ("activations", "temporaries", "inputs", "other")
    )
    return sum(block.bytes for block in alike) > 0.7 * ledger.allocated_at(moment)


def _with_expression(request: Request, entry: types.TracebackType) -> Request:
    frame = entry.tb_frame
    node: ast.AST | None = source.running_expression(frame.f_code, entry.tb_lasti)
    text = ast.unparse(node) if node else None
    with contextlib.suppress(SyntaxError):
        node = node or ast.parse(frames.source_line(frame.f_code.co_filename, entry.tb_lineno) or "")
    named = ((ast.unparse(each), _value_of(each, frame)) for each in (ast.walk(node) if node else ()))
    variables = {name: tuple(value.shape) for name, value in named if _is_plain_tensor(value)}
    expression = text if text and len(text) <= _MAX_EXPRESSION_CHARACTERS else None
    return dataclasses.replace(request, expression=expression, variables=tuple(variables.items()))


def _likely_shapes(entries: list[types.TracebackType], request: Request) -> Iterator[Shape]:
    """Sizes that the innermost call was given or, for an operation that keeps its shape, that of its operands."""
    frame = entries[0].tb_frame
    node = source.running_expression(frame.f_code, entries[0].tb_lasti)
    is_call = isinstance(node, ast.Call)
    parts = node.args if isinstance(node, ast.Call) else [node.left, node.right] if isinstance(node, ast.BinOp) else []
    values = [_value_of(each, frame) for each in parts]
    outer = [value for each in entries[1:_INNERMOST_FRAMES] for value in locals_of(each.tb_frame).values()]
    for sides in [*outer, values, *values]:
        if type(sides) in (list, tuple, torch.Size) and len(sides) < 8 and all(type(each) is int for each in sides):
            yield tuple(sides)
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else "mm" if "@" in (request.expression or "") else ""
    if not _CHANGES_SHAPE.search(name) and (shapes := [each.shape for each in values if _is_plain_tensor(each)]):
        with contextlib.suppress(RuntimeError):
            yield tuple(shapes[0] if is_call else torch.broadcast_shapes(*shapes))


def _first_that_takes(shapes: Iterator[Shape] | list[Shape], size_bytes: int) -> Shape | None:
    candidates = list(shapes)
    return next((each for size in (4, 2, 8, 1) for each in candidates if takes(each, size, size_bytes)), None)


def _value_of(node: ast.AST, frame: types.FrameType) -> Any:
    """Without running any code."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return locals_of(frame).get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            return attributes_of(_value_of(owner, frame)).get(name)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return [_value_of(each, frame) for each in items]
    return None


def _is_plain_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and not value.is_nested and not torch.nn.parameter.is_lazy(value)
