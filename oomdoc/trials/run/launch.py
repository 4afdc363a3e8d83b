"""oomdoc's side of `run`: start the script and collect its record."""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from oomdoc.engines.choose import Choice
from oomdoc.engines.launch import Launch, python_command
from oomdoc.guard.stopped import Prevented
from oomdoc.jobs.command.program import check_script
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import OUR_FAULT
from oomdoc.record.schema import Record, Run, Workload
from oomdoc.system.errors import InternalError, MeasureError, UsageError
from oomdoc.system.files import relative_path, write_atomically
from oomdoc.system.scratch import make_folder, remove
from oomdoc.system.signals import signal_name
from oomdoc.trials.run.script import ScriptJob
from oomdoc.trials.run.supervisor import Supervisor

_MAX_DIVERTED_FILES = 50  # named in a record. A judgement, since a script may write thousands


@dataclass(frozen=True)
class Request:
    command: tuple[str, ...]
    options: Options
    is_module: bool = False
    max_steps: int | None = None
    snapshot_path: Path | None = None
    keeps_stdout_clear: bool = False  # the script's output then goes to standard error
    records_every_step: bool = False


def check(request: Request, choice: Choice) -> None:
    if not choice.engine.runs_cuda:
        reason = choice.notes[0] if choice.notes else "Drop --engine portable."
        raise MeasureError(
            f"`run` needs a real GPU or the virtual one; only `probe` and `check` can do without. {reason}"
        )
    if request.max_steps is not None and request.max_steps < 1:
        raise UsageError(f"--steps {request.max_steps} is out of range. Give 1 or more.")
    if not request.is_module:
        check_script("run", request.command)


def run_script(request: Request, choice: Choice, should_stop: Callable[[], bool] = lambda: False) -> Record:
    with contextlib.ExitStack() as cleanup:
        scratch = make_folder("run-")
        cleanup.callback(remove, scratch)
        snapshot_path = scratch / "snapshot" if request.snapshot_path else None
        # With a cap the job is fuller than its card says, and a snapshot is read without oomdoc's help.
        needs_every_stack = request.records_every_step or choice.cap_bytes or snapshot_path
        job = ScriptJob(
            command=request.command,
            is_module=request.is_module,
            choice=dataclasses.replace(choice, index=0),
            max_steps=request.max_steps,
            may_sample_stacks=choice.engine.is_real and not needs_every_stack,
            record_path=scratch / "record",
            snapshot_path=snapshot_path,
            owner_pid=os.getpid(),
            last_call_path=scratch / "last-call",
        )
        try:
            (scratch / "job").write_bytes(pickle.dumps(job))
        except OSError as error:
            raise MeasureError(
                f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with free space."
            ) from None
        launch = Launch(choice.engine, scratch, request.options, is_guarded=not choice.engine.is_real)
        cleanup.callback(launch.close, keep_output=True)
        if choice.index:
            launch.environment["CUDA_VISIBLE_DEVICES"] = _visible_device(choice.index)
        command = [*python_command("oomdoc.trials.run.script"), str(scratch / "job")]
        stdout = sys.stderr if request.keeps_stdout_clear else None
        supervisor = Supervisor(job.last_call_path, job.record_path, should_stop)
        status = supervisor.run(lambda: subprocess.Popen(command, env=launch.environment, stdout=stdout))
        if request.snapshot_path and snapshot_path and snapshot_path.exists():
            write_atomically(request.snapshot_path, snapshot_path.read_bytes())
        return _completed(_read_record(job, status, supervisor), status, launch)


def _visible_device(index: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(index)
    if index >= len(visible.split(",")):
        raise UsageError(f"There is no cuda:{index} with CUDA_VISIBLE_DEVICES={visible}. Use a lower number.")
    return visible.split(",")[index]


def _read_record(job: ScriptJob, status: int, supervisor: Supervisor) -> Record:
    """The record that the script's process left, or else an empty one with a note that says why there is none."""
    result = None
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        result = pickle.loads(job.record_path.read_bytes())
    if isinstance(result, Record):
        return dataclasses.replace(result, notes=(*result.notes, *filter(None, [supervisor.kill_note])))
    if result and result.kind == OUR_FAULT:
        note = str(InternalError(result.message))
    elif result:
        note = f"Its memory could not be read at the end: {result.message.splitlines()[0]}"
    elif supervisor.kill_note:
        note = supervisor.kill_note
    elif status < 0:
        hint = " The system does that when the host's RAM runs out, which is not GPU memory." if status == -9 else ""
        note = f"The script was killed by {signal_name(-status)}.{hint}"
    elif status:
        note = f"The script ended with status {status} before anything could be measured."
    else:
        note = "Does it call .cuda()? Processes that it starts are not watched: use torchrun -m oomdoc run SCRIPT."
    run = Run(0, "error" if status or result else "finished")
    return Record(
        command="run", engine=job.choice.engine.name, workload=Workload(job.command[0]), run=run, notes=(note,)
    )


def _completed(record: Record, status: int, launch: Launch) -> Record:
    """Add what only oomdoc's own process knows: the exit code, and what the guard prevented."""
    assert record.run
    prevented = launch.guard.prevented() if launch.guard else Prevented()
    diverted = [relative_path(path, Path.cwd()) for path in prevented.files[:_MAX_DIVERTED_FILES]]
    if record.run.ended == "step_limit":
        exit_code = 0
    elif status < 0:
        exit_code = 128 - status  # as a shell reports a signal
    else:
        exit_code = status
    run = dataclasses.replace(
        record.run,
        exit_code=exit_code,
        diverted_files=tuple(diverted),
        diverted_bytes=prevented.written_bytes,
        output_folder=str(launch.guard.folder) if launch.guard and diverted else None,
    )
    notes = launch.guard.explain_failure() if launch.guard and run.ended == "error" else prevented.stopped_notes()
    return dataclasses.replace(record, run=run, notes=(*record.notes, *notes))
