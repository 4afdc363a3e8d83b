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
from oomdoc.watcher.attribution.shapes import stretched, takes
from oomdoc.watcher.evidence import Request

_SAYS_NOTHING = re.compile(r"^(_|<|forward$|apply$|convert$|fn$|inner|new_|decorate)|wrap")
_NAMES_SHOWN = 3


def failed_request(history: History, moment: int, nearby: Sequence[Shape] = ()) -> Request:
    """`nearby` are the shapes of the tensors at hand, which help in a step whose operations were not logged."""
    event = history.ledger.events[moment]
    size_bytes, stack = event["size"], event.get("frames") or ()
    place, function = location(frames.telling_frame(stack)), library_function(stack)
    clock = history.clock_at(moment)
    if calls := [call for call in history.calls if call.failed and call.last_clock == clock]:
        wanted = (each for call in reversed(calls) for each in call.wanted)
        shape, dtype = next((each for each in wanted if takes(each[0], _bytes_of(each[1]), size_bytes)), (None, None))
        return Request(size_bytes, place, calls[-1].name, calls[-1].input_shapes, shape, dtype, function)
    precedents = history.precedents.at(stack)
    found = [(each, each.shape) for each in precedents if takes(each.shape, _bytes_of(each.dtype), size_bytes)]
    found = found or [
        (each, shape)
        for each in precedents
        if (shape := stretched(each.shape, _bytes_of(each.dtype), size_bytes, nearby))
    ]
    names = {each.call.name for each in [pair[0] for pair in found] or precedents}
    shapes = {(shape, each.dtype) for each, shape in found}
    if len(shapes) > 1:  # a result with no sides of 1 is likelier than an operand that is ready to broadcast
        shapes = {each for each in shapes if 1 not in each[0][1:] and math.prod(each[0]) > 1}
    shape, dtype = shapes.pop() if len(shapes) == 1 else (None, None)
    return Request(size_bytes, place, names.pop() if len(names) == 1 else None, (), shape, dtype, function)


def library_function(stack: Sequence[Frame]) -> str | None:
    """The last few functions on the way from the user's line or the innermost module, such as `a() → b()`."""
    names = list(dict.fromkeys(_names_under_user(stack)))[:_NAMES_SHOWN]
    return " → ".join(f"{name}()" for name in reversed(names)) or None


def _names_under_user(stack: Sequence[Frame]) -> Iterator[str]:
    for frame in stack:
        origin = frames.origin_of(frame["filename"])
        if origin == frames.USER or frame["filename"] == MARKER_FILE:
            return
        is_told = origin != frames.PLUMBING or frame["name"] == "deepcopy"
        if is_told and not _SAYS_NOTHING.search(frame["name"]):
            yield frame["name"]


def _bytes_of(dtype: str) -> int:
    return getattr(torch, dtype).itemsize
