"""Tell a signal that was sent to oomdoc alone from one that the script has had as well.

A terminal, SLURM and torchrun signal a whole group of processes. Passing such a signal on would run the script's
handler a second time, in the middle of its checkpoint. A signal does not say how it was sent, so an idle process
stands in the same group, and reports those that reach it.
"""

import select
import subprocess
import sys
import time

from oomdoc.system import signals

_SAME_SENDING_SECONDS = 0.25  # a judgement: a scheduler signals a job's processes one after another
_REPORT_EACH_SIGNAL = """
import os, signal, sys, threading, time
def report():
    while True:
        print(int(signal.sigwait(list(map(int, sys.argv[1:])))), time.time(), flush=True)
threading.Thread(target=report, daemon=True).start()
sys.stdin.read()  # until oomdoc has gone. With that name here, `pkill -f oomdoc` finds this process too
os._exit(0)
"""


class Bystander:
    """The idle process. `Supervisor` makes one while signals are held back, asks it about each, and closes it."""

    def __init__(self) -> None:
        numbers = [str(int(number)) for number in signals.scripts_signals()]
        command = [sys.executable, "-I", "-S", "-c", _REPORT_EACH_SIGNAL, *numbers]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._heard_at: dict[int, float] = {}

    def also_got(self, number: int, got_at: float) -> bool:
        """Whether a signal that oomdoc got at this time came here too. It may wait a moment to see."""
        reports = self._process.stdout
        assert reports
        while self._heard_at.pop(number, 0) < got_at - _SAME_SENDING_SECONDS:
            seconds_left = max(0, got_at + _SAME_SENDING_SECONDS - time.time())
            readable, _, _ = select.select([reports], [], [], seconds_left)
            report = reports.readline().split() if readable else None
            if not report:
                return False
            self._heard_at[int(report[0])] = float(report[1])
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
