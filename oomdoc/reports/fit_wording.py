"""The sentences of `fit`, which speak in the script's own terms."""

from pathlib import PurePath

from oomdoc.record.schema import Coverage, Knob, Moment, Record
from oomdoc.reports import close_call, left_out
from oomdoc.system.units import format_bytes

# In characters, so that a ceiling's row fits on one line.
_LONGEST_KEY = 22
_LONGEST_PATH = 26
_MOST_MISSED = 3  # that a short report names
_FIRST_STEPS = 12  # a failure in these is one at the start, which needs no words


def outcome(record: Record, need: str, is_too_large_to_index: bool) -> tuple[str, str]:
    """Say whether the script fits and, apart from that, what one that runs out needs.

    `need` is in the words that `probe` would use, and empty if it is not known.
    """
    assert record.workload
    job = record.workload
    name = job.target if record.options and record.options.module else PurePath(job.target).name
    at = f" at {setting(job.batch_knob, job.batch)}" if job.batch_knob else ""
    if record.fits and record.peak:
        so_far = " as far as it was seen" if left_out.unseen(record) else ""
        return f"{name} {close_call.fits(record)}{at}{so_far}: it takes {format_bytes(record.peak.device_bytes)}.", ""
    if is_too_large_to_index:
        return f"{name}{at} {need}.", ""
    when = _when(record.coverage.failed_at, record.coverage) if record.coverage else ""
    return f"{name} runs out{at}{when and f', {when}'}.", f"It {need}." if need else ""


def _when(moment: Moment | None, coverage: Coverage) -> str:
    """Such as "in epoch 31 of 40". Empty for the first steps."""
    if not moment or not moment.steps:
        return ""
    if moment.steps == coverage.total_steps and moment.file and coverage.reached_end:
        return f"after training, at {moment.file}:{moment.line}"
    if moment.epoch > 1:
        time = f"epoch {moment.epoch:,}" + (f" of {coverage.epochs:,}" if coverage.reached_end else "")
        return f"in validation, in {time}" if moment.in_validation else f"in {time}"
    if moment.steps <= _FIRST_STEPS:
        return "in validation" if moment.in_validation else ""
    if moment.in_validation:
        return f"in validation, after step {moment.steps:,}"
    # Memory that rises little by little may have got there in a step that was left out.
    return f"{'by' if coverage.steps < coverage.total_steps else 'in'} step {moment.steps + 1:,}"


def setting(knob: Knob, value: int | None) -> str:
    """Write a value as the user would set it: `--batch-size 8` for a flag, `batch_size=8` in code."""
    is_spaced = knob.name.startswith("-") or (knob.name, knob.kind) == ("batch", "placeholder")
    return f"{knob.name}{' ' if is_spaced else '='}{amount(knob, value)}"


def amount(knob: Knob | None, steps: int | None) -> str:
    """A figure of the record's as the knob takes it, which differs for a fraction."""
    return f"{steps * knob.step:g}" if knob and steps and knob.step != 1 else str(steps)


def refusal(record: Record) -> str:
    """The job's own message at the refused value that is nearest to the ceiling, if it refused any."""
    found, job = record.ceilings, record.workload
    if not found or not job or not job.batch_knob:
        return ""
    refused = [point for point in found.tried if point.error and point.size == job.size]
    if not refused:
        return ""
    nearest = min(refused, key=lambda point: abs(point.batch - (found.batch or 0)))
    return f"It refused {setting(job.batch_knob, nearest.batch)}: {nearest.error}"


def ceiling_name(knob: Knob) -> str:
    """Name a knob with its place. A long key loses its sections, which the line makes unnecessary."""
    if not knob.file:
        return f"Largest {knob.name}"
    name = knob.name if len(knob.name) <= _LONGEST_KEY or knob.name.startswith("-") else knob.name.rpartition(".")[2]
    lines = ", ".join(map(str, (knob.line, *knob.other_lines)))
    place = f"{knob.file}:{lines}"
    return f"Largest {name} ({place if len(place) <= _LONGEST_PATH else PurePath(place).name})"


def coverage(record: Record, is_verbose: bool) -> list[str]:
    if not record.coverage:
        return []
    found = record.coverage
    peak = _when(found.peak_at, found)
    is_said = not record.fits and peak == _when(found.failed_at, found)
    seen = f"Seen: {', '.join(found.tried)}." + (f" The peak comes {peak}." if peak and not is_said else "")
    return [seen, *not_seen(record, is_verbose)]


def not_seen(record: Record, is_verbose: bool) -> list[str]:
    missed = list(record.coverage.missed) if record.coverage else []
    if len(missed) > _MOST_MISSED and not is_verbose:
        missed[_MOST_MISSED - 1 :] = [f"and {len(missed) - _MOST_MISSED + 1} more, which --verbose shows"]
    return [f"Not seen: {'; '.join(missed)}."] if missed else []
