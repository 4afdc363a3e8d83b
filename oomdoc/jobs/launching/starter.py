"""Get a worker or a trial from its command to the start of the job, and follow the processes that the job starts."""

import _thread
import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from oomdoc.compat import patches
from oomdoc.engines.engine import Engine
from oomdoc.jobs.launching.job_process import JobProcess, JobSearch
from oomdoc.jobs.launching.program import Program
from oomdoc.jobs.launching.typed import Command
from oomdoc.record.cards import Card
from oomdoc.system.errors import MeasureError

_POLL_SECONDS = 0.05
_MARKER = "--oomdoc-marker"  # an argument that no job has, to see whether a command passes its own on

HandOver = Callable[[JobProcess], NoReturn]


class Starter:
    """Knows whether the job is the command's own process or one that it starts.

    `LoadedScript` makes one, and calls `enter` in the worker. Each trial calls `reenter`, or `enter` again if it
    changes what comes before the job. `ScriptRun` uses the others to find the job and describe the command.
    """

    def __init__(self, engine: Engine, card: Card | None, process: JobProcess | None) -> None:
        self.process = process
        self._engine = engine
        self._card = card
        self._environment = dict(os.environ)  # as the command is to find them
        self._folder = os.getcwd()
        self._search: JobSearch | None = None

    @contextlib.contextmanager
    def as_typed(self) -> Iterator[None]:
        """Go back meanwhile to the folder and the PATH that the command was typed with, which the job may have left."""
        folder, path = os.getcwd(), os.environ.get("PATH", "")
        os.chdir(self._folder)
        os.environ["PATH"] = self._environment.get("PATH", "")
        try:
            yield
        finally:
            os.chdir(folder)
            os.environ["PATH"] = path

    def enter(self, command: Command) -> Program | None:
        """Make this process ready to be the job's, and return its program. None if the job has yet to be found."""
        if self.process:
            self.process = self._run_until_job(command)
            self.process.adopt()
        os.environ.update(JobSearch(self._engine, self._card, is_job=True).variables())  # for the job's own children
        return self.reenter(command)

    def reenter(self, command: Command) -> Program | None:
        """As `enter`, where nothing has changed before the job's own process."""
        if not self.process:
            os.environ.update(command.variables)
            return command.program
        # What the command made of a variable stands, unless this trial sets one that only the job reads.
        os.environ.update(
            {name: value for name, value in command.variables.items() if name not in self.process.variables}
        )
        return self.process.program

    def find_job(self, command: Command) -> JobProcess:
        """Run a command that is no Python, until one of its processes shows itself to be the job."""
        return JobSearch(self._engine, self._card).start(command, self._environment, self._folder)

    def search_children(self, program: Program, hand_over: HandOver, has_begun: Callable[[], bool]) -> None:
        """Call `hand_over` if a Python that this process starts proves to be the job, before this one `has_begun`."""
        if self.process:
            return
        search = self._search = JobSearch(self._engine, self._card)
        os.environ.update(search.variables())
        with self.as_typed():
            search.count_start(program)
        for point in patches.REPLACE_PROCESS:
            point.set(_run_and_exit)

        def wait_for_job() -> None:
            while not has_begun():
                if job := search.found():
                    hand_over(job)
                time.sleep(_POLL_SECONDS)
            search.call_off()

        _thread.start_new_thread(wait_for_job, ())  # unknown to `threading`, so a script that joins all threads ends

    def child_that_used_card(self) -> JobProcess | None:
        return self._search.fallback() if self._search else None

    def earlier_files(self, command: Command) -> tuple[str, ...]:
        """The files given to the processes before the job's. A shell that ended in `exec` is among them no more."""
        if not self.process:
            return ()
        typed = (os.path.normpath(os.path.join(self._folder, word)) for word in command.words)
        return tuple(dict.fromkeys([*filter(os.path.isfile, typed), *self.process.earlier_files]))

    def is_only_launched(self, command: Command) -> bool:
        """Whether the command is the job, or ends with the job's own words, as after a launcher."""
        if not self.process:
            return True
        # torch.distributed.launch and deepspeed put the rank in front of the job's arguments.
        ending = [word for word in self.process.program.argv if not re.fullmatch(r"--local[-_]rank=0", word)]
        return list(command.words[-len(ending) :]) == ending

    def passes_arguments(self, command: Command, own_flag: Sequence[str]) -> bool:
        """Whether what is typed after the command reaches the job. Unless the command shows that, it is tried.

        It is tried with the words of one of the job's own flags, if there is any: a front end may refuse others.
        """
        if not self.process or self.is_only_launched(command):
            return True
        added = tuple(own_flag or [_MARKER])
        with contextlib.suppress(MeasureError):
            marked = self._run_until_job(dataclasses.replace(command, words=(*command.words, *added)))
            return sorted(marked.program.arguments) == sorted([*self.process.program.arguments, *added])
        return False

    def has_later_steps(self, command: Command) -> bool:
        """Whether the command could use the GPU after its job. Unless the command shows that it cannot, it is tried."""
        if self.is_only_launched(command):
            return False
        search = JobSearch(self._engine, self._card, self.process, passes_job=True)
        return search.goes_on_after_job(command, self._environment, self._folder)

    def _run_until_job(self, command: Command) -> JobProcess:
        return JobSearch(self._engine, self._card, self.process).start(command, self._environment, self._folder)


def _run_and_exit(path: str, words: Any, environment: Any = None) -> NoReturn:
    """Stand in for `exec`, which would replace the trial along with the front end that called it."""
    sys.exit(subprocess.call(words, executable=path, env=environment))
