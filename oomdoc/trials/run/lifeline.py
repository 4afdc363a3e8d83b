"""End a script when the oomdoc that started it has gone, whatever the script does with signals."""

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from oomdoc.guard import inside as guard
from oomdoc.guard.seccomp import kill_unasked

_POLL_SECONDS = 0.5
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows the second kills


def hold(owner_pid: int, last_call: Path, on_last_call: Callable[[], None]) -> None:
    """Start a thread that ends this process and its children when the owner has gone.

    It also calls `on_last_call`, in a further thread, when the file `last_call` appears.
    """
    is_owners_child = os.getppid() == owner_pid  # which knows at once, even if the owner stays as a zombie

    def watch() -> None:
        has_called = False
        while psutil.pid_exists(owner_pid) and (os.getppid() == owner_pid or not is_owners_child):
            if last_call.exists() and not has_called:
                has_called = True
                _thread.start_new_thread(on_last_call, ())
            time.sleep(_POLL_SECONDS)
        if not is_owners_child and not last_call.parent.exists():  # the owner ended in order, and left this running
            return
        guard.end_other_processes()
        for process in (*psutil.Process().children(recursive=True), psutil.Process()):
            with contextlib.suppress(OSError):
                kill_unasked(process.pid, _KILL)

    _thread.start_new_thread(watch, ())  # unknown to `threading`, so a script that joins every thread still ends
