"""One record for a command, from those that its processes left."""

import contextlib
import dataclasses
import pickle
from collections.abc import Sequence

from oomdoc.record.outcome_kinds import OUR_FAULT
from oomdoc.record.schema import Record, Run, Workload
from oomdoc.system.errors import InternalError
from oomdoc.system.signals import signal_name
from oomdoc.system.units import counted, first_few, format_bytes
from oomdoc.trials.crashes import SIMULATORS_FAULT, place_in
from oomdoc.trials.run.mailbox import Mailbox


def urgency(record: Record) -> tuple[bool, bool, int, int]:
    """A sort key that puts first a process that ran out, then one with a fault, then the fullest."""
    is_healthy = all(finding.caution for finding in record.findings)
    peak_bytes = record.peak.device_bytes if record.peak else 0
    return record.fits is not False, is_healthy, -peak_bytes, record.rank or 0


def collect(mailbox: Mailbox, blank: Record, status: int, kill_note: str | None) -> tuple[Record, int | None]:
    """The command's record, and the process that it is about. With none, `blank` gets a note that says why."""
    records: dict[int, Record] = {}
    troubles = []  # of the processes that left none
    for pid in mailbox.watched_pids():
        result = None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            result = pickle.loads(mailbox.path(pid, "record").read_bytes())
        if isinstance(result, Record):
            records[pid] = result
        elif result and result.kind == OUR_FAULT:
            troubles.append(str(InternalError(result.message)))
        elif result:
            troubles.append(f"Its memory could not be read at the end: {result.message.splitlines()[0]}")
        elif not kill_note and (status or mailbox.path(pid, "crash").exists()):
            troubles += _sudden_end(mailbox, pid, status)
    # A launcher, or a check that CUDA works, starts it and puts nothing there.
    used = {pid: record for pid, record in records.items() if record.fits is False or _allocated_bytes(record)}
    records = used or ({} if troubles else records)
    notes = (*troubles, *filter(None, [kill_note]))
    if not records:
        run = Run(0, "error" if status or troubles else "finished")
        return dataclasses.replace(blank, run=run, notes=notes or (_why_nothing(status),)), None
    lead_pid = min(records, key=lambda pid: urgency(records[pid]))
    record = _with_others(records.pop(lead_pid), list(records.values()))
    assert record.run
    if (troubles or status) and record.run.ended == "finished":  # but the command did not
        record = dataclasses.replace(record, run=dataclasses.replace(record.run, ended="error"))
        notes = notes or (f"The command ended with status {status}, in another process than this one.",)
    return dataclasses.replace(record, notes=(*record.notes, *notes)), lead_pid


def blank_record(engine_name: str, target: str) -> Record:
    return Record(command="run", engine=engine_name, workload=Workload(target))


def _with_others(lead: Record, others: Sequence[Record]) -> Record:
    """Add the job's other ranks, and name the other programs that used the GPU."""
    fellows = [other for other in others if None not in (lead.rank, other.rank) and _name(other) == _name(lead)]
    rest = [f"{_name(other)} ({format_bytes(_allocated_bytes(other))})" for other in others if other not in fellows]
    notes = [f"This is about {_name(lead)}. These had tensors on the GPU too: {first_few(rest)}."] if rest else []
    ranks = tuple(sorted(fellows, key=lambda fellow: fellow.rank or 0))
    rank = lead.rank if ranks else None
    return dataclasses.replace(lead, rank=rank, others=ranks or lead.others, notes=(*lead.notes, *notes))


def _sudden_end(mailbox: Mailbox, pid: int, status: int) -> list[str]:
    """What is known of a process that ended without a record: where, and how far it had got."""
    progress = mailbox.progress_of(pid)
    crash_path = mailbox.path(pid, "crash")
    crash = crash_path.read_text(errors="replace") if crash_path.exists() else ""
    if not progress or not (crash or status or progress.peak_bytes):
        return []
    steps = f"It had taken at least {counted(progress.steps, 'step')}, and its" if progress.steps else "Its"
    seen = f" {steps} tensors had peaked at {format_bytes(progress.peak_bytes)} or more." if progress.peak_bytes else ""
    if crash:
        return [f"{progress.name} crashed{place_in(crash)}. {SIMULATORS_FAULT}{seen}"]
    return [f"{_why_nothing(status) if status else f'{progress.name} ended before it could be reported.'}{seen}"]


def _why_nothing(status: int) -> str:
    if status < 0:
        hint = " The system does that when the host's RAM runs out, which is not GPU memory." if status == -9 else ""
        return f"The script was killed by {signal_name(-status)}.{hint}"
    if status:
        return f"The script ended with status {status} before anything could be measured."
    return "Does it call .cuda()? None of the command's Python processes started CUDA."


def _name(record: Record) -> str:
    return record.workload.target if record.workload else ""


def _allocated_bytes(record: Record) -> int:
    return record.peak.allocated_bytes if record.peak else 0
