"""Kill a process with all that it started, or one that is about to use up the host's RAM."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence

import psutil

from oomdoc.system.host_memory import host_memory

# Of the host's RAM. Both are judgements.
_HOST_RESERVE_SHARE = 0.05  # with less than this available, the system may soon kill something
_CULPRIT_SHARE = 0.2  # a process that holds no more than this is not blamed for the shortage
_POLL_SECONDS = 0.1


class HostMemoryGuard:
    """Kills a worker's process that is about to use up the RAM, before the system picks a victim of its own.

    `WorkerClient` makes one with its list of workers, which may grow. A thread polls from then until `stop`. The client
    reads `has_killed` to explain a trial that left no outcome.
    """

    def __init__(self, workers: Sequence["subprocess.Popen[bytes]"]) -> None:
        self.has_killed = False
        self._workers = workers
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            memory = host_memory()
            if memory.available_bytes < _HOST_RESERVE_SHARE * memory.total_bytes:
                with contextlib.suppress(psutil.Error):
                    self._kill_culprit(_CULPRIT_SHARE * memory.total_bytes)

    def _kill_culprit(self, least_bytes: float) -> None:
        roots = [psutil.Process(worker.pid) for worker in list(self._workers) if worker.poll() is None]
        family = []
        for root in roots:
            family += [root, *root.children(recursive=True)]
        culprit = max(family, key=lambda process: process.memory_info().rss, default=None)
        if culprit and culprit.memory_info().rss > least_bytes:
            self.has_killed = True
            culprit.kill()


def kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """Kill a process, its group, and any descendant that has left the group."""
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    if hasattr(os, "killpg"):
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    for kill in [process.kill, *(descendant.kill for descendant in descendants)]:
        with contextlib.suppress(OSError, psutil.Error):
            kill()
    process.wait()
    with contextlib.suppress(OSError):
        if process.stdin:
            process.stdin.close()


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
