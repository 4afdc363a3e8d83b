"""The modelled allocator's history and snapshot, in PyTorch's own format."""

import os
import sys
from collections import deque
from types import CodeType, FrameType
from typing import Any

from oomdoc.system.frames import Frame
from oomdoc.trace.allocator import Allocator, Span

_OWN_FOLDER = os.path.dirname(__file__)
BACKWARD_ENTRY = "run_backward_on_card"  # on a card, backward has its own thread and so no stack beyond this


class Trace:
    """The latest events of the modelled allocator, with the Python stack of each request.

    `PortableMeter.start_history` gives one to the card's `Memory`, which then calls `record` and `record_failure`.
    `snapshot` reads it.
    """

    def __init__(self, max_events: int) -> None:
        self.events: deque[dict[str, Any]] = deque(maxlen=max_events)
        self.stacks: dict[int, list[Frame]] = {}  # of the live blocks, by address
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame | None]] = {}

    def record(self, action: str, address: int, size: int) -> None:
        stack: list[Frame] = []
        if action == "alloc":
            stack = self.stacks[address] = self._stack()
        elif action == "free_requested":
            stack = self.stacks.pop(address, stack)
        self.events.append({"action": action, "addr": address, "size": size, "stream": 0, "frames": stack})

    def record_failure(self, size: int, free_bytes: int) -> None:
        event = {"action": "oom", "device_free": free_bytes, "size": size, "stream": 0, "frames": self._stack()}
        self.events.append(event)

    def _stack(self) -> list[Frame]:
        """The running stack, innermost first, without this engine's own frames."""
        stack = []
        frame: FrameType | None = sys._getframe(2)
        while frame:
            code = frame.f_code
            key = (id(code), frame.f_lasti)
            if key not in self._frames:  # the code is kept so that its id stays its own
                shown = {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
                self._frames[key] = code, None if code.co_filename.startswith(_OWN_FOLDER) else shown
            if known := self._frames[key][1]:
                stack.append(known)
            elif code.co_name == BACKWARD_ENTRY:
                break
            frame = frame.f_back
        return stack


def snapshot(allocator: Allocator, trace: Trace | None) -> dict[str, Any]:
    stacks = trace.stacks if trace else {}
    return {
        "segments": [_segment(run, allocator.is_expandable, stacks) for run in allocator.mapped_runs()],
        "device_traces": [list(trace.events) if trace else []],
    }


def _segment(run: list[Span], is_expandable: bool, stacks: dict[int, list[Frame]]) -> dict[str, Any]:
    allocated_bytes = sum(span.bytes for span in run if span.requested_bytes)
    return {
        "device": 0,
        "address": run[0].address,
        "total_size": sum(span.bytes for span in run),
        "allocated_size": allocated_bytes,
        "active_size": allocated_bytes,
        "requested_size": sum(span.requested_bytes for span in run),
        "stream": 0,
        "segment_type": "small" if run[0].pool.is_small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": is_expandable,
        "frames": [],
        "blocks": [
            {
                "address": span.address,
                "size": span.bytes,
                "requested_size": span.requested_bytes,
                "state": "active_allocated" if span.requested_bytes else "inactive",
                "frames": stacks.get(span.address, []),
            }
            for span in run
        ],
    }
