"""The processes of one guarded run: telling them from all others, and ending them.

A child can leave its parent, its session and its environment behind, as daemons do, but it keeps its resource limits.
So each process carries a mark in the limit on file locks, which Linux stores and has not enforced since 2.4.
Where there is no such limit, the family is the first process and its descendants.
"""

import contextlib
import hashlib
import os
import signal
import sys
from collections.abc import Collection

import psutil

from oomdoc.guard.seccomp import kill_unasked

NO_TRIAL = 0  # a worker, what it starts while loading, and all of a simulated `run`

_RLIMIT_LOCKS = 10
_TRIAL_BITS = 20  # the mark's lower bits. The 40 above them stand for the run
_KILLING_ROUNDS = 10  # a process may start another just before it dies


class Family:
    """Tells which processes belong to one run, and to which of its trials.

    `Guard` makes one in oomdoc's process, and guarded processes make their own with the same `name`, which differs from
    run to run. The run's first process and each trial call `mark_this_process`, and their children inherit the mark.
    `Rules` asks `trial_of`, and `Guard` calls `end` after each trial and after the run.
    """

    def __init__(self, name: str) -> None:
        self._run_number = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:5], "big")
        self._first_processes: set[psutil.Process] = set()

    def add_first_process(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._first_processes.add(psutil.Process(pid))

    def mark_this_process(self, trial: int) -> None:
        if sys.platform == "linux":
            import resource

            with contextlib.suppress(OSError, ValueError):
                mark = self._run_number << _TRIAL_BITS | trial
                resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))

    def trial_of(self, pid: int) -> int | None:
        """The number of the trial that a process belongs to, or None if it is outside the run."""
        trial = self._marked_trial(pid)
        if trial is None:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                return NO_TRIAL if self._first_processes.intersection([process, *process.parents()]) else None
        return trial

    def end(self, trial: int | None = None, spared: Collection[int] = ()) -> None:
        """Kill the marked processes of one trial, or of the whole run."""
        passed_over = {os.getpid(), *spared}
        for _ in range(_KILLING_ROUNDS):
            trials = {pid: self._marked_trial(pid) for pid in psutil.pids() if pid not in passed_over}
            found = [pid for pid, its_trial in trials.items() if its_trial is not None and trial in (None, its_trial)]
            if not found:
                return
            for pid in found:
                with contextlib.suppress(OSError):
                    kill_unasked(pid, signal.SIGKILL)
            passed_over.update(found)

    def _marked_trial(self, pid: int) -> int | None:
        if sys.platform == "linux":
            import resource

            with contextlib.suppress(OSError, ValueError):
                run_number, trial = divmod(resource.prlimit(pid, _RLIMIT_LOCKS)[0], 1 << _TRIAL_BITS)
                return trial if run_number == self._run_number else None
        return None
