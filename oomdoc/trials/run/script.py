"""The process that `oomdoc run` starts: it runs the user's script as Python would, and leaves a record in a file.

torch is not imported until the script imports it, since a script may first set variables that torch reads.
"""

import os
import pickle
import signal
import sys
import threading
import time
import types
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oomdoc.engines.choose import Choice
from oomdoc.guard import inside as guard
from oomdoc.jobs.command.execution import after_torch_import, execute
from oomdoc.system import debug, frames, signals
from oomdoc.system.files import write_atomically
from oomdoc.trials.run import lifeline

if TYPE_CHECKING:
    from oomdoc.trials.run.session import Session
    from oomdoc.watcher.stack_sampling import StackSampling

# These times are judgements.
_SAME_SIGNAL_SECONDS = 1.0  # two signals this close are one: sent to each process by name, it also comes through oomdoc
_STEP_SECONDS = 3.0  # how long a last call waits for the end of a step. Well within the supervisor's REPORT_SECONDS
_INTERRUPTED_SECONDS = 60  # a script that ends this soon after a signal is taken to have been ended by it

_MAX_CHAINED_ERRORS = 10  # a bound, since an error's causes may form a cycle


@dataclass(frozen=True)
class ScriptJob:
    command: tuple[str, ...]  # the script or module, and its arguments
    is_module: bool
    choice: Choice
    max_steps: int | None
    may_sample_stacks: bool
    record_path: Path
    snapshot_path: Path | None
    owner_pid: int
    last_call_path: Path  # oomdoc makes it when it is about to kill the script


class _Stop(SystemExit):
    """Ends the script through its own `finally` blocks."""


class _Script:
    """Runs the user's script under a `Session`, and writes its record once.

    `main` makes one and calls `run`. When the script imports torch, `_on_torch` prepares the engine. When it starts
    CUDA, `_start_watching` makes the session. The record is written by whichever comes first: the script's end or
    error, the step limit, a signal, or the supervisor's last call. A script that never starts CUDA leaves none.
    """

    def __init__(self, job: ScriptJob) -> None:
        self._job = job
        self._pid = os.getpid()
        self._session: Session | None = None
        self._has_concluded = False
        self._has_last_call = False
        self._concluding = threading.RLock()
        self._signals = [signal.SIGINT, *signals.stop_signals()]
        self._signalled_at = -_SAME_SIGNAL_SECONDS

    def run(self) -> None:
        os.environ.update(self._job.choice.variables)
        after_torch_import(self._on_torch)
        for number in self._signals:
            signal.signal(number, self._on_signal)
        lifeline.hold(self._job.owner_pid, self._job.last_call_path, self._on_last_call)
        try:
            signals.let_through()
            execute(self._job.command, self._job.is_module)
        except SystemExit as error:
            self._conclude("finished" if not error.code else "error", error)
            raise
        except BaseException as error:
            self._conclude("interrupted" if isinstance(error, KeyboardInterrupt) else "error", error)
            _hide_our_frames(error)
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
        self._conclude("finished", None)

    def _on_torch(self) -> None:
        from oomdoc.compat import cuda
        from oomdoc.watcher.stack_sampling import StackSampling

        choice = self._job.choice
        choice.engine.prepare()
        choice.engine.insert(choice.card)
        stack_sampling = StackSampling() if self._job.may_sample_stacks else None
        cuda.when_started(lambda: self._start_watching(stack_sampling))

    def _start_watching(self, stack_sampling: "StackSampling | None") -> None:
        from oomdoc.trials.run.session import Session

        if os.getpid() == self._pid:
            choice = self._job.choice
            meter = choice.engine.open(choice.card, _first_device(), choice.cap_bytes, is_ours=False)
            self._session = Session(meter, choice, self._on_step, stack_sampling)

    def _on_last_call(self) -> None:
        """Write the record before oomdoc kills the script. It runs in a thread of its own.

        It first leaves time for `_on_step` to do so, since between steps is the safer moment. But the script may take
        no more of them.
        """
        self._has_last_call = True
        time.sleep(_STEP_SECONDS)
        self._write_record("interrupted", None)
        if not self._session:  # so that oomdoc does not wait for a record
            self._job.record_path.touch()

    def _on_step(self, steps: int) -> None:
        if self._has_last_call:
            self._write_record("interrupted", None)
            return
        if self._has_concluded and self._job.max_steps:  # the script swallowed our request to stop
            _flush()
            os._exit(0)
        if self._job.max_steps and steps >= self._job.max_steps:
            self._conclude("step_limit", None)
            raise _Stop(0)

    def _on_signal(self, number: int, _: Any) -> None:
        if os.getpid() != self._pid:  # a DataLoader's worker
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            os._exit(128 + number)
        if time.monotonic() - self._signalled_at < _SAME_SIGNAL_SECONDS:
            return
        self._signalled_at = time.monotonic()
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        self._conclude("interrupted", None)
        raise _Stop(128 + number)

    def _conclude(self, ended: str, error: BaseException | None) -> None:
        if self._has_concluded or not self._session or os.getpid() != self._pid:
            return
        was_signalled = self._signalled_at > 0
        if was_signalled and time.monotonic() - self._signalled_at < _INTERRUPTED_SECONDS:
            ended = "interrupted"  # though the script, like Lightning, may have turned that into an exit
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)
        self._write_record(ended, error)
        for number in self._signals:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    def _write_record(self, ended: str, error: BaseException | None) -> None:
        with self._concluding:
            if self._has_concluded or not self._session:
                return
            from oomdoc.trials.errors import outcome_of_error

            self._has_concluded = True
            job = self._job
            try:
                result: object = self._session.record(job.command[0], ended, error, job.snapshot_path)
            except Exception as problem:  # after a device-side assert, for one, CUDA answers nothing more
                result = outcome_of_error(problem)
            write_atomically(job.record_path, pickle.dumps(result))


def _first_device() -> int:
    """Guess which card the script will use. The first call of a model corrects the guess."""
    import torch

    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdigit() and int(rank) < torch.cuda.device_count() else 0


def _hide_our_frames(error: BaseException | None, depth: int = 0) -> None:
    """Take oomdoc's frames out of a traceback and its causes', so that it reads as it would without oomdoc."""
    if error is None or depth > _MAX_CHAINED_ERRORS:
        return
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        if not frames.is_ours(entry.tb_frame.f_code.co_filename):
            kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    _hide_our_frames(error.__cause__ or error.__context__, depth + 1)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def main() -> None:
    job: ScriptJob = pickle.loads(Path(sys.argv[1]).read_bytes())
    frames.show_paths_from_here()
    debug.start_logging()
    guard.start()
    _Script(job).run()
