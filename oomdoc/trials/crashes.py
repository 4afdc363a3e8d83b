"""Read the stacks that faulthandler leaves when a process crashes or hangs."""

import os
import re
from pathlib import Path

from oomdoc.system import frames
from oomdoc.system.files import relative_path

SIMULATORS_FAULT = "That is probably the virtual GPU's fault, and not your code's: please report it."

_STACK_LINE = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


def place_in(report: str) -> str:
    """Say where the process was, as in ` at train.py:12`. Empty if that is not known."""
    stacks = report.split("\n\n")
    # Idle threads are listed too. Where none is marked as the culprit, the main thread is the last.
    current = [stack for stack in stacks if "Current thread" in stack]
    for stack in [*current, *reversed(stacks)]:
        frame = frames.telling_frame({"filename": name, "line": line} for name, line in _STACK_LINE.findall(stack))
        if frame:
            name = frames.short_path(frame["filename"])
            return f" at {relative_path(name, Path.cwd()) if os.path.isabs(name) else name}:{frame['line']}"
    return ""
