"""A running frame's variables, in every version of Python."""

import ctypes
import inspect
import sys
import types
from typing import Any


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Read a frame's variables without making the frame keep them alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.version_info < (3, 13) and not frame.f_trace:
        snapshot.clear()  # the frame would keep this copy, and with it every tensor that the function later drops
    return variables


def set_local(frame: types.FrameType, name: str, value: Any) -> None:
    """Change a variable of a running frame."""
    snapshot = frame.f_locals
    snapshot[name] = value
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # later ones write through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if not frame.f_trace:
            snapshot.clear()
