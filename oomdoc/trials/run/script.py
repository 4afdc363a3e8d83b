"""A Python process under `oomdoc run`: it runs its program as Python would, and leaves a record if it uses the GPU.

torch is not imported until the program imports it, since a script may first set variables that torch reads.
"""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oomdoc.engines.choose import Choice
from oomdoc.engines.virtual import ranks
from oomdoc.guard import inside as guard
from oomdoc.jobs.command.execution import after_torch_import, execute_as_python
from oomdoc.jobs.launching import forks
from oomdoc.jobs.launching.program import Program
from oomdoc.jobs.launching.typed import Command
from oomdoc.jobs.shortening.route import Route
from oomdoc.jobs.tracing import hooks, rewriting
from oomdoc.jobs.tracing.branches import Branches
from oomdoc.jobs.tracing.rest import rest_of_job
from oomdoc.record.nccl import nccl_notes, with_nccl
from oomdoc.record.options import Options
from oomdoc.record.schema import Coverage, Record
from oomdoc.system import debug, frames, signals, startup
from oomdoc.system.files import write_atomically
from oomdoc.trials.run import lifeline
from oomdoc.trials.run.mailbox import Mailbox

if TYPE_CHECKING:
    from oomdoc.trials.run.session import Session
    from oomdoc.watcher.stack_sampling import StackSampling

# These times are judgements.
_SAME_SIGNAL_SECONDS = 1.0  # two signals this close are one: sent to each process by name, it also comes through oomdoc
_STEP_SECONDS = 3.0  # how long a last call waits for the end of a step. Well within the supervisor's REPORT_SECONDS
_INTERRUPTED_SECONDS = 60  # a script that ends this soon after a signal is taken to have been ended by it
_PROGRESS_SECONDS = 1.0  # between notes of how far it has got, which are all that a crash leaves
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ScriptJob:
    """How to watch each Python of the command. It is their `Follower`."""

    choice: Choice
    max_steps: int | None
    may_sample_stacks: bool
    wants_snapshot: bool
    mailbox: Mailbox
    owner_pid: int
    typed: str  # the command
    folder: str  # that the report's paths start from

    def run(self, program: Program) -> None:
        _Script(self, program, is_first=False).run()


class _Stop(SystemExit):
    """Ends the script at the step limit, through its own `finally` blocks."""


class _Script:
    """Runs one process's program under a `Session`, and writes its record once.

    `main` or the `ScriptJob` makes one and calls `run`. As the program imports torch, `_on_torch` prepares the engine.
    When it starts CUDA, `_start_watching` makes the session. The record is written by whichever comes first: the
    program's end or error, the step limit, a signal, or the supervisor's last call. Until CUDA starts, a process that
    the command started is left as it is.
    """

    def __init__(self, job: ScriptJob, program: Program, is_first: bool) -> None:
        self._job = job
        self._program = program
        self._is_first = is_first  # oomdoc started it
        self._pid = os.getpid()
        self._name = program.name
        self._choice = job.choice
        self._session: Session | None = None
        self._has_concluded = False
        self._has_last_call = False
        self._has_step_limit = False
        self._concluding = threading.RLock()
        self._signals: list[int] = []  # that it handles
        self._signalled_at = -_SAME_SIGNAL_SECONDS
        self._progress_at = 0.0
        self._branches = Branches()

    def run(self) -> None:
        frames.show_paths_from(Path(self._job.folder))
        debug.start_logging()
        after_torch_import(self._on_torch)
        forks.follow_children()
        if self._job.max_steps:  # so that the report can name what the steps did not reach
            rewriting.start()
        if self._is_first:
            self._stay_in_touch()
            signals.let_through()
        elif os.path.isfile(self._name):
            self._name = frames.shown_path(os.path.abspath(self._name))
        try:
            execute_as_python(self._program, self._on_end)
            self._on_end(None)
        finally:
            self._hold_command()

    def _stay_in_touch(self) -> None:
        """Handle the signals that ask to stop, unless the program does, and listen for oomdoc."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, *signals.stop_signals()) if is_main_thread else ():
            if self._is_first or signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._signals.append(number)
                signal.signal(number, self._on_signal)
        lifeline.hold(self._job.owner_pid, self._job.mailbox.last_call, self._on_last_call)

    def _on_torch(self) -> None:
        from torch.compiler import is_dynamo_compiling

        from oomdoc.compat import cuda
        from oomdoc.watcher.stack_sampling import StackSampling

        with contextlib.suppress(OSError):
            self._job.mailbox.path(self._pid, "torch").touch()
        hooks.branches, hooks.is_compiling = self._branches, is_dynamo_compiling
        self._choice.engine.prepare()
        self._choose_card()
        stack_sampling = StackSampling() if self._job.may_sample_stacks else None
        cuda.when_started(lambda: self._start_watching(stack_sampling))

    def _choose_card(self) -> None:
        """Insert the simulated card, with NCCL's allowance if this process is known by now to stand for several."""
        choice = self._job.choice
        if choice.card:
            among = Options(ranks=ranks.simulated_ranks())
            notes = (*choice.notes, *nccl_notes(among))
            self._choice = dataclasses.replace(choice, card=with_nccl(choice.card, among), notes=notes)
        choice.engine.insert(self._choice.card)

    def _start_watching(self, stack_sampling: "StackSampling | None") -> None:
        from oomdoc.trials.caught import when_thread_runs_out
        from oomdoc.trials.run.session import Session

        if forks.is_loaders_worker() or not self._job.mailbox.folder.exists():  # the run may be over
            return
        if os.getpid() != self._pid:  # the program has forked, and this is where it uses the card
            self._pid = os.getpid()
            self._is_first = False
        if not self._is_first:
            self._stay_in_touch()
        forks.at_end_of_child(self._on_childs_end)
        if multiprocessing.parent_process():
            self._name = frames.shown_path(sys.argv[0])
        self._choose_card()
        choice = self._choice
        meter = choice.engine.open(choice.card, _first_device(), choice.cap_bytes, is_ours=False)
        self._session = Session(meter, choice, self._on_step, stack_sampling)
        self._note_progress(0)
        when_thread_runs_out(lambda error: self._write_record("error", error))
        if choice.card and not faulthandler.is_enabled():
            faulthandler.enable(self._job.mailbox.path(self._pid, "crash").open("wb"))

    def _on_end(self, error: BaseException | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._conclude("finished", error)
        else:
            self._conclude("interrupted" if isinstance(error, KeyboardInterrupt) else "error", error)

    def _on_childs_end(self, error: BaseException | None) -> None:
        self._on_end(error)
        self._hold_command()

    def _hold_command(self) -> None:
        """After the step limit, exit only once the command is paused. It would take this for a finished job."""
        mailbox = self._job.mailbox
        if self._has_step_limit and not self._is_first and os.getpid() == self._pid:
            mailbox.stop.touch()
            while not mailbox.paused.exists():
                time.sleep(_POLL_SECONDS)

    def _on_last_call(self) -> None:
        """Write the record before oomdoc kills the script. It runs in a thread of its own.

        It first leaves time for `_on_step` to do so, since between steps is the safer moment. But the script may take
        no more of them.
        """
        self._has_last_call = True
        time.sleep(_STEP_SECONDS)
        self._write_record("interrupted", None)

    def _on_step(self, steps: int) -> None:
        if self._has_last_call:
            self._write_record("interrupted", None)
            return
        if self._has_step_limit:  # the script swallowed our request to stop
            self._hold_command()
            _flush()
            os._exit(0)
        if self._job.max_steps and steps >= self._job.max_steps:
            self._has_step_limit = True
            self._conclude("step_limit", None)
            raise _Stop(0)
        if steps <= 1 or time.monotonic() - self._progress_at > _PROGRESS_SECONDS:
            self._note_progress(steps)

    def _note_progress(self, steps: int) -> None:
        assert self._session
        self._progress_at = time.monotonic()
        self._job.mailbox.note_progress(self._pid, self._name, steps, self._session.peak_bytes())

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
        if signal.getsignal(number) != self._on_signal:  # the script's own handler has called this one, and decides
            return
        self._conclude("interrupted", None)
        # Die as it would have without oomdoc. On an exception, `subprocess.run` would kill a job that is saving.
        _flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _conclude(self, ended: str, error: BaseException | None) -> None:
        if self._has_concluded or not self._session or os.getpid() != self._pid:
            return
        was_signalled = self._signalled_at > 0
        if was_signalled and time.monotonic() - self._signalled_at < _INTERRUPTED_SECONDS:
            ended = "interrupted"  # though the script, like Lightning, may have turned that into an exit
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)
        # A DataLoader raises an error from its handler of SIGCHLD, wherever Python is, when a signal ends its workers.
        childs_end = [signal.SIGCHLD] if self._signals and os.name == "posix" else []
        with signals.handled(childs_end, lambda *_: None):
            self._write_record(ended, error)
        for number in self._signals:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    def _write_record(self, ended: str, error: BaseException | None) -> None:
        with self._concluding:
            if self._has_concluded or not self._session:
                return
            from oomdoc.trials.errors import outcome_of_error

            self._has_concluded = True
            mailbox = self._job.mailbox
            snapshot_path = mailbox.path(self._pid, "snapshot") if self._job.wants_snapshot else None
            try:
                typed = None if self._is_first else self._job.typed
                record = self._session.record(self._name, ended, error, snapshot_path, typed_command=typed)
                if ended == "step_limit":
                    record = dataclasses.replace(record, coverage=self._coverage(record))
                if self._choice.card and self._session.case and self._session.case.parts.request:
                    write_atomically(mailbox.path(self._pid, "case"), pickle.dumps(self._session.case))
                result: object = dataclasses.replace(record, rank=None if self._is_first else self._real_rank())
            except Exception as problem:  # after a device-side assert, for one, CUDA answers nothing more
                result = outcome_of_error(problem)
            write_atomically(mailbox.path(self._pid, "record"), pickle.dumps(result))

    def _coverage(self, record: Record) -> Coverage:
        """What the job still had before it, when the step limit stopped it."""
        assert record.run
        rest = rest_of_job(frames.live_stack(sys._getframe()))
        unseen = tuple(dict.fromkeys([*self._branches.unseen(None), *rest]))
        return Coverage(
            missed=tuple(map(str, unseen)),
            steps=record.run.steps,
            saw_validation=record.run.saw_validation,
            unseen=unseen,
            total_steps=record.run.steps,
            route=Route.FIRST_STEPS.value,
        )

    def _real_rank(self) -> int | None:
        """This process's rank, if the job's other ranks really run."""
        import torch.distributed

        if self._choice.card:
            return None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
        return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else None


def _first_device() -> int:
    """Guess which card the script will use. The first call of a model corrects the guess."""
    import torch

    rank = os.environ.get("LOCAL_RANK", "")
    return int(rank) if rank.isdigit() and int(rank) < torch.cuda.device_count() else 0


def _flush() -> None:
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # hung up, closed, or interrupted in a write
        sys.stdout.flush()
        sys.stderr.flush()


def main() -> None:
    """The command's first process. Under the guard it confines itself, and so all that follows."""
    job: ScriptJob
    command: Command
    job, command, variables = pickle.loads(Path(sys.argv[1]).read_bytes())
    guard.start()
    os.environ.update(variables)
    if command.program:
        _Script(job, command.program, is_first=True).run()
    else:
        signals.let_through()
        startup.become(list(command.words))
