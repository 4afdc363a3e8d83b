"""Get a job past its checks on made-up values, and own up where such values may still have made it fail.

values.py reports each read of such a value here. `VirtualMeter` then asks for the notes, and for a suspicion.
"""

import sys
from collections import defaultdict
from types import FrameType
from typing import Any

from oomdoc.engines import dependence, passing_values
from oomdoc.engines.lookahead import outside_oomdoc
from oomdoc.system import frames
from oomdoc.system.units import first_few

# What a wrong value can cause. A missing file, name or attribute has another reason.
_FROM_VALUES = (AssertionError, ValueError, ArithmeticError, LookupError, SystemExit)

_passed: dict[str, None] = {}  # the checks whose answer was changed, as file:line, in order
_reading_lines: defaultdict[str, set[int]] = defaultdict(set)  # that have read made-up values, by file


def answer(made_up: Any) -> Any:
    """The value to give a job that reads a made-up one: the same, unless that would fail a check."""
    frame = outside_oomdoc(sys._getframe())
    if not frame:  # a thread of autograd's
        return made_up
    choice = passing_values.choose(frame, made_up)
    if not choice.fails_anyway:  # as in the message of an error that has another cause
        note_read()
    if check := _outside_torch(choice.check):
        _passed[f"{frames.shown_path(check.f_code.co_filename)}:{check.f_lineno}"] = None
    return choice.value


def note_read() -> None:
    """Remember that the running line has read made-up values."""
    if frame := _outside_torch(sys._getframe()):
        _reading_lines[frame.f_code.co_filename].add(frame.f_lineno)


def notes() -> list[str]:
    if not _passed:
        return []
    checks, verb = ("The checks", "were") if len(_passed) > 1 else ("The check", "was")
    return [f"{checks} at {first_few(list(_passed))} {verb} taken to pass: the virtual GPU made up the values."]


def suspicion(error: BaseException) -> str | None:
    """What to say of an error, if a line on its way used made-up values."""
    stack = frames.stack_of(error)
    if not stack or not _can_come_of_values(error, stack[0]):
        return None
    for frame in stack:
        filename = frame["filename"]
        if filename not in _reading_lines:
            continue
        if line := dependence.source_of(filename, frame["line"], _reading_lines[filename]):
            return (
                f"This may be the virtual GPU's fault: it computes nothing, so {frames.shown_path(filename)}:{line} "
                "read made-up values. If the job passes this line on a real GPU, skip the line here."
            )
    return None


def _can_come_of_values(error: BaseException, innermost: frames.Frame) -> bool:
    """Whether a wrong value could cause it. A RuntimeError from a kernel is about shapes, types or memory."""
    source = frames.source_line(innermost["filename"], innermost["line"]) or ""
    return isinstance(error, _FROM_VALUES) or (isinstance(error, RuntimeError) and "raise " in source)


def _outside_torch(frame: FrameType | None) -> FrameType | None:
    """This frame or its nearest caller that is the user's or a library's."""
    while frame and frames.origin_of(frame.f_code.co_filename) > frames.LIBRARY:
        frame = frame.f_back
    return frame
