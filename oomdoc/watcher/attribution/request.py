"""The request that failed: its operation, the shape that it asked for, and the library's function that made it."""

import math
import re
from collections.abc import Iterator, Sequence

import torch

from oomdoc.system import frames
from oomdoc.system.frames import Frame, location
from oomdoc.system.units import Shape
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.markers import MARKER_FILE
from oomdoc.watcher.attribution.precedents import Precedent
from oomdoc.watcher.attribution.shapes import stretched, takes
from oomdoc.watcher.evidence import Request

_SAYS_NOTHING = re.compile(r"^(_|<|forward$|apply$|convert$|fn$|inner|new_|decorate)|wrap")
_NAMES_SHOWN = 3  # functions. Chosen to keep the chain short enough for a report's line


def failed_request(history: History, moment: int, nearby: Sequence[Shape] = ()) -> Request:
    """Describe the request that failed at a moment.

    `nearby` are the shapes of the tensors at hand, which help in a step whose operations were not logged.
    """
    size_bytes = history.ledger.events[moment]["size"]
    stack = history.ledger.stack_at(moment)
    place = location(frames.telling_frame(stack))
    function = library_function(stack)
    clock = history.clock_at(moment)
    if calls := [call for call in history.calls if call.failed and call.last_clock == clock]:
        wanted = (output for call in reversed(calls) for output in call.wanted)
        fitting = ((shape, dtype) for shape, dtype in wanted if takes(shape, _element_bytes(dtype), size_bytes))
        shape, dtype = next(fitting, (None, None))
        return Request(size_bytes, place, calls[-1].name, calls[-1].input_shapes, shape, dtype, function)
    precedents = history.precedents.at(stack)
    matches = _matching_precedents(precedents, size_bytes, nearby)
    likely = [precedent for precedent, _ in matches] or precedents
    operations = {precedent.call.name for precedent in likely}
    operation = operations.pop() if len(operations) == 1 else None
    results = {(shape, precedent.dtype) for precedent, shape in matches}
    if len(results) > 1:  # a result with no sides of 1 is likelier than an operand that is ready to broadcast
        results = {(shape, dtype) for shape, dtype in results if 1 not in shape[1:] and math.prod(shape) > 1}
    shape, dtype = results.pop() if len(results) == 1 else (None, None)
    return Request(size_bytes, place, operation, (), shape, dtype, function)


def _matching_precedents(
    precedents: list[Precedent], size_bytes: int, nearby: Sequence[Shape]
) -> list[tuple[Precedent, Shape]]:
    """The earlier results that have this size or, failing those, can be stretched to it. Each with that shape."""
    matches = []
    for precedent in precedents:
        if takes(precedent.shape, _element_bytes(precedent.dtype), size_bytes):
            matches.append((precedent, precedent.shape))
    if matches:
        return matches
    for precedent in precedents:
        if shape := stretched(precedent.shape, _element_bytes(precedent.dtype), size_bytes, nearby):
            matches.append((precedent, shape))
    return matches


def library_function(stack: Sequence[Frame]) -> str | None:
    """The last few functions on the way from the user's line or the innermost module, such as `a() → b()`."""
    names = list(dict.fromkeys(_names_under_user(stack)))[:_NAMES_SHOWN]
    return " → ".join(f"{name}()" for name in reversed(names)) or None


def _names_under_user(stack: Sequence[Frame]) -> Iterator[str]:
    for frame in stack:
        origin = frames.origin_of(frame["filename"])
        if origin == frames.USER or frame["filename"] == MARKER_FILE:
            return
        is_telling = origin != frames.PLUMBING or frame["name"] == "deepcopy"
        if is_telling and not _SAYS_NOTHING.search(frame["name"]):
            yield frame["name"]


def _element_bytes(dtype: str) -> int:
    return getattr(torch, dtype).itemsize
