"""The page's words and figures outside its charts."""

import shlex
from dataclasses import dataclass

from oomdoc.record.schema import Record, TrialPoint
from oomdoc.reports import fit_wording, wording
from oomdoc.system.units import format_bytes, format_range, format_shape

_KNOBS = {
    "placeholder": "where it stands in the script's arguments",
    "argument": "a number in the command",
    "flag": "the script's own flag",
    "variable": "a variable of the environment",
    "config": "a key, changed in a copy and not in your file",
    "shell": "a number in a shell script, changed in a copy and not in your file",
    "literal": "a constant, changed in a copy and not in your file",
    "setting": "a setting of the script's trainer",
    "loader": "the batch size of the script's DataLoader",  # only in older records
}
_OUTCOMES = {"memory": "no room", "model": "refused", "index": "index limit"}


@dataclass(frozen=True)
class Trial:
    value: str
    result: str
    fits: bool
    is_ceiling: bool


@dataclass(frozen=True)
class Ceiling:
    name: str
    value: str
    remark: str
    trials: list[Trial]


def status(record: Record) -> tuple[str, str]:
    """A class for the verdict's colour, and a mark that says the same without colour."""
    if record.fits is False and not record.close_call:
        return "bad", "✗"
    if not wording.is_good_news(record):
        return "warn", "!"
    if wording.mark(record) == "?":
        return "warn", "?"
    return ("good", "✓") if record.fits else ("plain", "i")


def subject(record: Record) -> str:
    """The subtitle without the engine, which has a label of its own."""
    return wording.subtitle(record).removesuffix(wording.engine_label(record)).removesuffix(" · ")


def name_of(other: Record) -> str:
    rank = other.run.rank if other.run and other.run.rank is not None else other.rank
    if rank is not None:
        return f"Rank {rank}"
    return f"GPU {other.device.index}" if other.device and other.device.index is not None else "Then"


def side_by_side(record: Record) -> list[Record]:
    """List the records of one job's cards or ranks, in their own order. Empty unless there are several."""
    measured = [member for member in (record, *record.others) if member.peak and member.device]
    if record.command == "explain" or len(measured) < 2:
        return []
    return sorted(measured, key=lambda member: (member.rank or 0, (member.device and member.device.index) or 0))


def ceilings(record: Record) -> list[Ceiling]:
    """Each ceiling with the trials that varied it alone."""
    found, workload = record.ceilings, record.workload
    if not found or not workload:
        return []
    tried = sorted(found.tried, key=lambda point: (point.batch, point.size or ()))
    at_own_size = [point for point in tried if point.size == workload.size]
    at_own_batch = [point for point in tried if point.batch == workload.batch]
    by_batch = [
        _trial(point, fit_wording.amount(workload.batch_knob, point.batch), point.batch == found.batch)
        for point in at_own_size
    ]
    by_size = [
        _trial(point, format_shape(point.size), point.size == found.size) for point in at_own_batch if point.size
    ]
    rows = wording.ceilings(record, verbose=True)
    has_batch_row = found.batch is not None and (record.command != "fit" or workload.batch_knob)
    trials_by_row = [by_batch, by_size] if has_batch_row else [by_size]
    return [Ceiling(*row, trials) for row, trials in zip(rows, trials_by_row, strict=False)]


def script_command(record: Record) -> str:
    if not record.options or not record.workload:
        return ""
    module = ["-m"] if record.options.module else []
    return shlex.join([*module, record.options.target, *record.options.script_arguments])


def knobs(record: Record) -> list[str]:
    """How `fit` set the batch and the size."""
    job = record.workload
    if not job:
        return []
    sentences = []
    for name, knob in (("batch", job.batch_knob), ("size", job.size_knob)):
        if knob:
            lines = "".join(f", {line}" for line in knob.other_lines)
            at = f" at {wording.place(knob.file, knob.line)}{lines}" if knob.file else ""
            sentences.append(f"The {name} was set through `{knob.name}`{at}: {_KNOBS.get(knob.kind, knob.kind)}.")
    return sentences


def _trial(point: TrialPoint, value: str, is_ceiling: bool) -> Trial:
    fits = point.outcome == "fits"
    result = format_bytes(point.device_bytes) if fits and point.device_bytes else _OUTCOMES.get(point.outcome)
    return Trial(value, result or point.outcome, fits, fits and is_ceiling)


def peak_figures(record: Record) -> list[tuple[str, str]]:
    """The peak under the names that PyTorch and nvidia-smi give it."""
    peak = record.peak
    if not peak:
        return []
    figures = [("Allocated", format_bytes(peak.allocated_bytes)), ("Reserved", format_bytes(peak.reserved_bytes))]
    if peak.needs_bytes and record.fits:  # otherwise it is the headline's figure
        figures.append(("Smallest card that runs it", format_bytes(peak.needs_bytes)))
    if peak.device_bytes_at_most and not peak.at_failure:
        least_bytes = peak.device_bytes_at_least or peak.device_bytes
        figures.append(("Expect in nvidia-smi", format_range(least_bytes, peak.device_bytes_at_most)))
    return figures


def failure_figures(record: Record) -> list[tuple[str, str]]:
    failure = record.failure
    if not failure:
        return []
    sizes = {
        "Asked for": failure.requested_bytes,
        "Free": failure.free_bytes,
        "Allocated": failure.allocated_bytes,
        "Reserved": failure.reserved_bytes,
        "Card": failure.total_bytes,
    }
    figures = [(name, format_bytes(size)) for name, size in sizes.items() if size is not None]
    return [*figures, ("Step", f"{failure.step:,}")] if failure.step else figures


def remarks(record: Record) -> list[str]:
    closing = " ".join(wording.run_remarks(record)) if record.run else wording.assumed_card(record)
    models = "" if record.run else wording.other_models(record)
    return [remark for remark in (*record.notes, models, closing) if remark]


def code_at(record: Record, file: str | None, line: int | None) -> str | None:
    return next((use.code for use in record.lines if (use.file, use.line) == (file, line)), None)
