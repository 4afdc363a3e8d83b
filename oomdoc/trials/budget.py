"""When a command stops running trials: once its time is up, or when the user says so."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from oomdoc.record.schema import BUDGET, INTERRUPT

_POLL_SECONDS = 0.1  # a judgement: Ctrl-C seems to act at once


class OutOfTime(Exception):
    """A trial was asked for after the end, or was killed by it. Nothing was learnt, so it has no outcome."""


class Budget:
    """The time that one command may take, counted from when this is made.

    `Devices` makes one, and tells it by `on_end` how to kill the trials under way. `examine` calls `enforce`
    once there is a verdict, and wraps each further question in `trying`. A runner calls `check` before and after each
    trial. Setting `interrupted` ends it at any time.
    """

    def __init__(self, seconds: float, interrupted: threading.Event) -> None:
        self.ended_by: str | None = None
        self.untried: list[str] = []
        self._end_seconds = time.monotonic() + seconds
        self._interrupted = interrupted
        self._is_enforced = False

    @property
    def seconds_left(self) -> float:
        return self._end_seconds - time.monotonic()

    def enforce(self) -> None:
        self._is_enforced = True

    def check(self) -> None:
        """Raise `OutOfTime` if it has ended."""
        if self._has_ended():
            raise OutOfTime

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Leave the block if time runs out in it, and list `what` as untried."""
        try:
            yield
        except OutOfTime:
            self.untried.append(what)

    @contextlib.contextmanager
    def on_end(self, kill: Callable[[], None]) -> Iterator[None]:
        """Call `kill`, from another thread, if it ends during the block."""
        is_left = threading.Event()

        def keep_time() -> None:
            while not is_left.wait(_POLL_SECONDS):
                if self._has_ended():
                    kill()
                    return

        threading.Thread(target=keep_time, daemon=True).start()
        try:
            yield
        finally:
            is_left.set()

    def _has_ended(self) -> bool:
        if self._interrupted.is_set():
            self.ended_by = self.ended_by or INTERRUPT
        elif self._is_enforced and time.monotonic() >= self._end_seconds:
            self.ended_by = self.ended_by or BUDGET
        return bool(self.ended_by)
