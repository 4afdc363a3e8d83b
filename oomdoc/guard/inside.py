"""The guard's side in a guarded process: a worker, a simulated script, or any Python that they start."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from oomdoc.guard import caches, reads, stopped, trackers
from oomdoc.guard.shadow import Shadow

if TYPE_CHECKING:
    from oomdoc.guard.fallback import PythonGuard
    from oomdoc.guard.family import Family


class _Process:
    """Puts this process under the guard.

    `start` makes one in each guarded Python, before any of the user's code, from the variables that `Guard` has set.
    The run's first process also confines itself, and with that all that it will start. A worker's fork then calls
    `enter_trial`.
    """

    def __init__(self) -> None:
        self._base = self.shadow = Shadow(Path(os.environ["OOMDOC_SHADOW"]))
        self._scratch = os.environ.get("TMPDIR", "")
        self._shared_memory = os.environ.get("OOMDOC_SHARED_MEMORY", "")
        self._gate_path = os.environ.get("OOMDOC_GATE", "")
        self._writable, self._caches = _paths_in("OOMDOC_WRITABLE"), _paths_in("OOMDOC_CACHES")
        self._python_guard: PythonGuard | None = None
        if os.environ.get("OOMDOC_FIRST_PID") == "":
            self._confine()
        if os.environ.get("OOMDOC_ALLOW_UPLOADS") != "1":
            self._stop_uploads()
        reads.vouch_for_http_clients()
        trackers.overrule_script()
        if has_native_guard():
            caches.open_to_downloads(self._caches, ctypes.CDLL(None).oomdoc_guard_download_into)
        else:
            caches.open_to_downloads(self._caches, lambda _: None)
            self._guard_in_python()

    def family(self) -> "Family":
        from oomdoc.guard.family import Family  # on use, since another Python that the script starts may lack psutil

        return Family(self._gate_path)

    def enter_trial(self, number: int) -> None:
        working_folder = os.getcwd()  # which may be one that was made while loading
        self.family().mark_this_process(number)
        self.shadow = self._base.of_trial(number)
        os.environ["OOMDOC_SHADOW"] = str(self.shadow.folder)
        os.environ["TMPDIR"] = tempfile.tempdir = os.path.join(self._scratch, str(number))
        os.environ["OOMDOC_SHARED_MEMORY"] = self._shared_memory and os.path.join(self._shared_memory, str(number))
        restart_in_fork()
        if self._python_guard:
            self._python_guard.overlay.shadow = self.shadow
        os.chdir(working_folder)

    def _confine(self) -> None:
        from oomdoc.guard.family import NO_TRIAL

        os.environ["OOMDOC_FIRST_PID"] = str(os.getpid())
        self.family().mark_this_process(NO_TRIAL)
        if sys.platform == "linux":
            from oomdoc.guard.confinement import confine

            folders = [os.path.dirname(path) if path.endswith("*") else path for path in self._writable]
            confine(self._gate_path, [str(self.shadow.folder), *folders, *self._caches], has_native_guard())

    def _stop_uploads(self) -> None:
        from oomdoc.guard import hub, uploads

        def note(upload: str) -> None:
            self._note(stopped.UPLOAD, upload)

        uploads.HttpGuard(note)
        hub.HubGuard(note)

    def _guard_in_python(self) -> None:
        from oomdoc.guard.fallback import PythonGuard
        from oomdoc.guard.python_gate import PythonGate
        from oomdoc.guard.rules import Rules

        family, allows_network = self.family(), os.environ.get("OOMDOC_ALLOW_NETWORK") == "1"
        family.add_first_process(int(os.environ.get("OOMDOC_FIRST_PID", os.getpid())))
        rules = Rules(family, [str(self.shadow.folder), *self._writable], allows_network, self._note)
        PythonGate(rules, allows_network, self._note)
        self._python_guard = PythonGuard(self.shadow, self._writable, self._note)

    def _note(self, kind: str, what: str) -> None:
        self.shadow.note_stopped(kind, what)


_process: _Process | None = None


def start() -> _Process | None:
    """Put this process under the guard, once, before any of the user's code. Only if oomdoc has asked for that."""
    global _process
    if not _process and os.environ.get("OOMDOC_SHADOW"):
        _process = _Process()
    return _process


def enter_trial(number: int) -> None:
    """Move to the folders that `Guard.start_trial` has made."""
    if process := start():
        process.enter_trial(number)


def forget_writes() -> None:
    """Start again from the real files."""
    if process := start():
        process.shadow.clear()


def end_other_processes() -> None:
    """Kill the rest of the run. It is for when oomdoc has gone, and cannot do that itself."""
    if process := start():
        process.family().end()


def has_native_guard() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "oomdoc_guard_restart")


def restart_in_fork() -> None:
    """Make the native guard read its variables again, so that a fork can have a shadow of its own."""
    if has_native_guard():
        ctypes.CDLL(None).oomdoc_guard_restart()


def _paths_in(variable: str) -> list[str]:
    return [path for path in os.environ.get(variable, "").split(os.pathsep) if path]
