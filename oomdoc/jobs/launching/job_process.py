"""Which of a command's processes is the job, and how a trial takes that process's place.

The first trial runs the whole command under a `JobSearch`, and the first Python that trains says that it is the job.
After that the command is run only until that Python starts. It stops there and tells how it was started, and a worker
that has torch imported already goes on in its stead.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from oomdoc.engines.engine import Engine
from oomdoc.engines.virtual import ranks
from oomdoc.engines.virtual.build import torch_folder
from oomdoc.jobs.launching import following, stand_ins
from oomdoc.jobs.launching.program import SCRIPT, Program
from oomdoc.jobs.launching.typed import Command
from oomdoc.record.cards import Card
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import write_atomically

_POLL_SECONDS = 0.02
_WAITING_SECONDS = 0.5
_LATER_STEPS_SECONDS = 10  # a judgement: a command that only tidies up after its job has ended by then
_NEEDS_ITS_PARENT = "--multiprocessing-fork"  # such a child reads its work from a pipe, so no trial can take its place
_NOTHING_ON_GPU = "None of its Python processes put anything on the GPU."
# These belong to one worker or trial, and so are not taken over from the process that it stands in for.
_OWN_VARIABLES = ("OOMDOC_SHADOW", "OOMDOC_SHARED_MEMORY", "OOMDOC_FOLLOWER", "TMPDIR")


@dataclass(frozen=True)
class JobProcess:
    """How one of a command's Pythons was started."""

    program: Program
    folder: str
    variables: Mapping[str, str]
    import_paths: tuple[str, ...]
    executable: str
    torch_folder: str
    earlier_files: tuple[str, ...]  # named in the command lines that led to it, outermost first: scripts and configs
    identity: tuple[str, int]  # its program, and how often the command had started that before

    def adopt(self) -> None:
        """Give this process the other's folder, environment and import path."""
        environment = {**self.variables, **_own_variables()}
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(self.folder)
        sys.path[:0] = [path for path in self.import_paths if path not in sys.path]
        sys.executable = self.executable


@dataclass(frozen=True)
class JobSearch:
    """The `Follower` of the Pythons that a trial or a worker starts.

    With `wanted`, that process reports as it starts. Without, one reports when it shows itself to be the job, unless
    the trial `is_job` itself. All others run on the trial's engine, as the steps that come before the job.
    """

    engine: Engine
    card: Card | None
    wanted: JobProcess | None = None
    is_job: bool = False
    passes_job: bool = False  # the wanted process ends at once, and any that later turns to torch reports
    keeps_off_card: bool = False  # a process that starts CUDA is ended, since nothing is yet known of a real card
    folder: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="search-")))
    started_at: float = field(default_factory=time.time)

    def variables(self, command: Command | None = None) -> dict[str, str]:
        """What to add to the environment, so that the command's Pythons come here."""
        command = command or Command(())
        programs = stand_ins.variables_for(command, self.folder / "programs", self.card)
        return {**programs, **following.variables_for(self, self.folder / "follower"), **command.variables}

    def found(self) -> JobProcess | None:
        """The process that has reported as the job, if one has."""
        return self._read("job")

    def fallback(self) -> JobProcess | None:
        """Where none has trained: the first that ran a model, or else the first that allocated."""
        return self.found() or self._read("model") or self._read("tensor")

    def start(self, command: Command, environment: Mapping[str, str], folder: str) -> JobProcess:
        """Run a command until its job reports. Raises `MeasureError` if it ends first."""
        process = self._launch(command, environment, folder)
        while not self.found() and self._is_running(process):
            time.sleep(_POLL_SECONDS)
        if job := self.fallback():
            return job
        if process.returncode:
            raise MeasureError(f"The command ended with status {process.returncode} before it trained. See its output.")
        missed = f"It did not start {self.wanted.program.name} this time." if self.wanted else _NOTHING_ON_GPU
        raise MeasureError(f"The command has ended. {missed}")

    def goes_on_after_job(self, command: Command, environment: Mapping[str, str], folder: str) -> bool:
        """Run a command that `passes_job`. One that then fails, or does not end, is taken to have more to do."""
        process = self._launch(command, environment, folder)
        passed = self.folder / "passed"
        while not self.found() and self._is_running(process):
            if passed.exists() and time.time() - passed.stat().st_mtime > _LATER_STEPS_SECONDS:
                return True
            time.sleep(_POLL_SECONDS)
        return bool(self.found() or process.returncode)

    def call_off(self) -> None:
        """Let every process run on, since the trial has proved to be the job itself."""
        (self.folder / "called-off").touch()

    def _launch(self, command: Command, environment: Mapping[str, str], folder: str) -> "subprocess.Popen[bytes]":
        environment = {**environment, **_own_variables(), **self.variables(command)}
        try:
            return subprocess.Popen(command.words, env=environment, cwd=folder)
        except OSError as error:
            raise MeasureError(f"Cannot start {command.words[0]}: {error.strerror}. Check the command.") from None

    def _is_running(self, process: "subprocess.Popen[bytes]") -> bool:
        status = process.poll()
        return status is None or (status == 0 and bool(following.processes_under(self.folder / "follower")))

    # In each Python that the command starts

    def run(self, program: Program) -> None:
        from oomdoc.jobs.command.execution import after_torch_import, execute_as_python

        this = JobProcess(
            program=program,
            folder=os.getcwd(),
            variables=dict(os.environ),
            import_paths=tuple(sys.path),
            executable=sys.executable,
            torch_folder=str(torch_folder()),
            earlier_files=_files_named_by_ancestors(),
            identity=self.count_start(program),
        )
        if self.wanted and self.wanted.identity == this.identity:
            if self.passes_job:
                (self.folder / "passed").touch()
                os._exit(0)
            self._stop_as_job(this)
        after_torch_import(lambda: self._on_torch(this))
        execute_as_python(program)

    def count_start(self, program: Program) -> tuple[str, int]:
        """Note that a program has started, and return its identity.

        A script that the command has just written may get a new name each time, so all such go by one.
        """
        is_generated = program.kind == SCRIPT and os.path.getmtime(program.target) > self.started_at
        name = "generated" if is_generated else ascii(program.target)
        with (self.folder / "started").open("a+") as log:
            log.seek(0)
            earlier = log.read().splitlines().count(name)
            print(name, file=log)
        return name, earlier

    def _on_torch(self, this: JobProcess) -> None:
        from oomdoc.compat import cuda
        from oomdoc.jobs.launching.first_use import FirstUse

        if self.passes_job:
            self._stop_if_later(this)
            cuda.when_started(lambda: self._stop_if_later(this))
        self.engine.prepare()
        self.engine.insert(self.card)
        ranks.connect()
        if self.keeps_off_card:
            cuda.when_started(lambda: os._exit(1))
        elif not (self.wanted or self.is_job or _NEEDS_ITS_PARENT in this.program.arguments):
            FirstUse(lambda name: self._report(name, this), lambda: self._stop_as_job(this))

    def _stop_if_later(self, this: JobProcess) -> None:
        if (self.folder / "passed").exists():
            self._stop_as_job(this)

    def _stop_as_job(self, this: JobProcess) -> None:
        """Report, and wait to be killed. Meanwhile the command neither goes on nor clears up what the job needs."""
        self._report("job", this)
        while not (self.folder / "called-off").exists():
            time.sleep(_WAITING_SECONDS)

    def _report(self, name: str, this: JobProcess) -> None:
        if not (self.folder / name).exists():
            write_atomically(self.folder / name, pickle.dumps(this))

    def _read(self, name: str) -> JobProcess | None:
        path = self.folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None


def _own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}


def _files_named_by_ancestors() -> tuple[str, ...]:
    import psutil

    files: list[str] = []
    for parent in psutil.Process().parents():
        about = parent.as_dict(["environ", "cmdline", "cwd"])
        if not following.is_followed(about["environ"] or {}):
            break
        paths = (os.path.join(about["cwd"] or "", word) for word in about["cmdline"] or ())
        files[:0] = [os.path.abspath(path) for path in paths if os.path.isfile(path)]
    return tuple(dict.fromkeys(files))
