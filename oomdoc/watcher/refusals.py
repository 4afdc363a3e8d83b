"""Every out-of-memory error that reaches Python, whether or not the script catches it."""

import contextlib
import sys
import threading
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass

from oomdoc.compat import cuda, patches
from oomdoc.compat.autograd import running_node
from oomdoc.compat.tracing import untraced
from oomdoc.system import frames
from oomdoc.system.frames import Frame
from oomdoc.system.units import Shape


@dataclass(frozen=True)
class Refusal:
    bytes: int
    stack: list[Frame]
    node: tuple[str, list[Shape]] | None  # in backward: its name, and the shapes of the gradients that it makes


class RefusalLog:
    """Calls `on_error` for each request that the allocator refuses and that becomes a Python error.

    `Watcher` makes one where CUDA runs, and stops it at the end. The allocator calls `_observe` at every refusal, but
    cuDNN survives many by itself. So one counts only once torch makes an error of it, which calls `_make_error`.
    """

    def __init__(self, on_error: Callable[[Refusal, list[types.FrameType]], None]) -> None:
        self.last: Refusal | None = None
        self._pending: Refusal | None = None
        self._on_error: Callable[[Refusal, list[types.FrameType]], None] | None = on_error
        self._thread = threading.get_ident()
        cuda.observe_failures(self._observe)
        initialise = patches.OUT_OF_MEMORY_INIT.get()
        self._patch = patches.OUT_OF_MEMORY_INIT.set(untraced(lambda *args: self._make_error(initialise, *args)))

    def stop(self) -> None:
        self._on_error = None
        self._patch.close()

    def _observe(self, _: int, size_bytes: int) -> None:
        if self._on_error:
            with contextlib.suppress(Exception):  # it would take the place of the script's own error
                self._pending = Refusal(size_bytes, list(frames.live_stack(self._running_frame())), running_node())

    def _make_error(self, initialise: Callable[..., None], *args: object) -> None:
        initialise(*args)
        if self._pending and self._on_error:
            self.last, self._pending = self._pending, None
            self._on_error(self.last, [frame for frame, _ in traceback.walk_stack(self._running_frame())])

    def _running_frame(self) -> types.FrameType:
        """The script's innermost frame. Backward has a thread of its own, which the script's waits for."""
        caller = sys._getframe(1)  # a frame that held itself would keep the script's frames, and their tensors
        is_in_script = frames.telling_frame(frames.live_stack(caller))
        return caller if is_in_script else sys._current_frames().get(self._thread, caller)
