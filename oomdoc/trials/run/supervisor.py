"""Start a script, pass signals on to it, and end it if it will not end."""

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil

from oomdoc.system import signals
from oomdoc.system.signals import signal_name
from oomdoc.system.units import MIB
from oomdoc.trials.run.bystander import Bystander
from oomdoc.trials.run.mailbox import Mailbox
from oomdoc.trials.run.processes import CommandProcesses

# These four are judgements, which trade a script's last checkpoint against the user's wait.
GRACE_SECONDS = 20  # between a signal and killing a script that ignores it
REPORT_SECONDS = 20  # and then for its record
_BULK_WRITE_BYTES = 16 * MIB  # a script that writes this much in one grace period gets another
_INSISTENT_SIGNALS = 3  # this many requests to stop cut the grace period short
_POLL_SECONDS = 0.1


class Supervisor:
    """Runs one command, passes signals on to it, and kills it if it ignores a request to stop or reaches its limit.

    `run_command` makes one and calls `run` once, which returns when the command has ended. Before it kills the command,
    it makes the mailbox's `last_call` and waits for the records. `kill_note` then says so.
    """

    def __init__(self, mailbox: Mailbox, should_stop: Callable[[], bool]) -> None:
        self._mailbox = mailbox
        self._should_stop = should_stop
        self._stop_requests: list[int] = []
        self._to_pass_on: deque[tuple[int, float]] = deque()  # each signal, and when it came
        self._bystander: Bystander | None = None
        self._may_be_suspended = False
        self._process: CommandProcesses | None = None
        self.kill_note: str | None = None

    def run(self, start: Callable[[], CommandProcesses]) -> int:
        with signals.handled(signals.scripts_signals(), self._on_signal), contextlib.ExitStack() as cleanup:
            with signals.held_back():  # the script inherits that, until it has its handlers
                if os.name == "posix":
                    self._bystander = cleanup.enter_context(contextlib.closing(Bystander()))
                process = self._process = start()
            self._wait(lambda: bool(self._stop_requests) or self._should_stop() or self._mailbox.stop.exists())
            if self._mailbox.stop.exists():
                self._end_at_step_limit()
            if process.is_running() and not self._stop_requests:
                self._stop_requests.append(signal.SIGTERM)
                process.send_signal(signal.SIGTERM)
            started = time.monotonic()
            self._wait_out_grace()
            if process.is_running():
                self._kill(time.monotonic() - started)
            return process.status()

    def _end_at_step_limit(self) -> None:
        """Let the job's processes exit in their own time, since they may be saving. The rest of the command may not."""
        process = self._process
        assert process
        self._wait(process.have_working_ones_reported, REPORT_SECONDS)  # its other ranks are at the same step
        process.pause_parents()
        self._mailbox.paused.touch()
        self._wait(lambda: not process.is_one_still_exiting() or bool(self._stop_requests))
        process.terminate()
        self._wait(lambda: bool(self._stop_requests), GRACE_SECONDS)
        process.kill()

    def _on_signal(self, number: int, _: Any) -> None:
        """Queue a signal for the script. Only a request to stop starts the grace period: others are its business."""
        if number in (signal.SIGINT, *signals.stop_signals()):
            self._stop_requests.append(number)
        self._to_pass_on.append((number, time.time()))

    def _pass_signals_on(self) -> None:
        assert self._process
        while self._to_pass_on:
            number, got_at = self._to_pass_on.popleft()
            if self._bystander:
                has_had_it = self._bystander.also_got(number, got_at) and _shares_our_group(self._process.pid)
            else:
                has_had_it = number == signal.SIGINT  # from a Windows console
            if not has_had_it:
                self._process.send_signal(number)
            if signal_name(number) == "SIGTSTP":
                self._may_be_suspended = True

    def _stop_with_script(self) -> None:
        """After Ctrl-Z, suspend oomdoc once the script is suspended. The shell is waiting for that."""
        assert self._process
        with contextlib.suppress(psutil.Error):
            if self._may_be_suspended and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                self._may_be_suspended = False
                os.kill(os.getpid(), signal.SIGSTOP)

    def _wait_out_grace(self) -> None:
        """Wait for the script to end, and go on waiting while it writes in bulk: that may be its last checkpoint."""
        assert self._process
        while True:
            written_bytes = self._process.written_bytes()
            self._wait(lambda: len(self._stop_requests) >= _INSISTENT_SIGNALS, GRACE_SECONDS)
            if len(self._stop_requests) >= _INSISTENT_SIGNALS:
                return
            if self._process.written_bytes() - written_bytes < _BULK_WRITE_BYTES:
                return

    def _kill(self, waited_seconds: float) -> None:
        process = self._process
        assert process
        signal_count = len(self._stop_requests)
        with contextlib.suppress(OSError):
            self._mailbox.last_call.touch()
            self._wait(lambda: process.have_all_reported() or len(self._stop_requests) > signal_count, REPORT_SECONDS)
        if process.is_running():
            name = signal_name(self._stop_requests[0])
            self.kill_note = f"The script was still running {waited_seconds:.0f} s after {name}, so oomdoc killed it."
            process.kill()

    def _wait(self, is_done: Callable[[], bool], seconds: float = float("inf")) -> None:
        assert self._process
        deadline = time.monotonic() + seconds
        while self._process.is_running() and not is_done() and time.monotonic() < deadline:
            self._pass_signals_on()
            self._stop_with_script()
            self._process.wait(_POLL_SECONDS)


def _shares_our_group(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return os.getpgid(pid) == os.getpgrp()
    return False
